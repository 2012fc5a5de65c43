/* Every call keeps the GIL, which so gives a scaler to one thread at a time. */
#include "scaler.h"

#include "arguments.h"
#include "errors.h"
#include "library.h"
#include "memory.h"
#include "statistics.h"

static const char capsule_name[] = "libddp.scaler";

static int read_handle(PyObject *capsule, void *handle) {
    *(ddp_scaler **)handle = PyCapsule_GetPointer(capsule, capsule_name);
    return *(ddp_scaler **)handle != NULL;
}

bool scaler_hold(PyObject *argument, const char *name, PyObject **capsule,
                 const ddp_scaler **handle) {
    if (!argument) return true;
    *capsule = PyObject_GetAttrString(argument, "_handle");
    return (*capsule && read_handle(*capsule, (void *)handle)) ||
           argument_refuse(argument, name, "a libddp.LossScaler");
}

static void destroy(PyObject *capsule) {
    lib.ddp_scaler_destroy(PyCapsule_GetPointer(capsule, capsule_name));
}

static PyObject *create(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    ddp_scaler *scaler = NULL;
    if (!error_check(lib.ddp_scaler_create(1, NULL, &scaler))) return NULL;
    PyObject *capsule = PyCapsule_New(scaler, capsule_name, destroy);
    if (!capsule) lib.ddp_scaler_destroy(scaler);
    return capsule;
}

static PyObject *get(PyObject *module, PyObject *capsule) {
    (void)module;
    ddp_scaler *scaler = NULL;
    ddp_scaler_state state = {.struct_size = sizeof state};
    if (!read_handle(capsule, (void *)&scaler) ||
        !error_check(lib.ddp_scaler_get_state(scaler, &state)))
        return NULL;
    return Py_BuildValue("(dddddLLLiO)", lib.ddp_scaler_scale(scaler), state.growth_factor,
                         state.backoff_factor, state.min_scale, state.max_scale,
                         (long long)state.growth_interval, (long long)state.good_steps,
                         (long long)state.overflows, state.hysteresis,
                         state.is_static ? Py_True : Py_False);
}

static PyObject *set(PyObject *module, PyObject *arguments) {
    (void)module;
    ddp_scaler *scaler = NULL;
    double scale = 0;
    long long counts[3];
    ddp_scaler_state state = {.struct_size = sizeof state};
    if (!PyArg_ParseTuple(arguments, "O&(dddddLLLip)", read_handle, &scaler, &scale,
                          &state.growth_factor, &state.backoff_factor, &state.min_scale,
                          &state.max_scale, &counts[0], &counts[1], &counts[2], &state.hysteresis,
                          &state.is_static)) {
        return NULL;
    }
    state.growth_interval = counts[0];
    state.good_steps = counts[1];
    state.overflows = counts[2];
    return error_check(lib.ddp_scaler_set_state(scaler, scale, &state)) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *update(PyObject *module, PyObject *arguments) {
    (void)module;
    ddp_scaler *scaler = NULL;
    PyObject *argument = NULL;
    ddp_statistics statistics;
    bool ok = PyArg_ParseTuple(arguments, "O&O", read_handle, &scaler, &argument) &&
              statistics_from_python(argument, &statistics) &&
              error_check(lib.ddp_scaler_update(scaler, &statistics));
    return ok ? Py_NewRef(Py_None) : NULL;
}

static void release_capsule(void *capsule) { Py_DECREF(capsule); }

static PyObject *move(PyObject *module, PyObject *arguments) {
    (void)module;
    ddp_scaler *scaler = NULL;
    PyObject *device = NULL;
    PyObject *stream = NULL;
    placement place = {0};
    if (!PyArg_ParseTuple(arguments, "O&OO", read_handle, &scaler, &device, &stream) ||
        !placement_read(&place, device, absent_if_none(stream))) {
        return NULL;
    }
    ddp_call_options options = {0};
    placement_apply(&place, &options);
    const float *scale = NULL;
    if (!error_check(lib.ddp_scaler_move(scaler, &options, &scale))) return NULL;
    memory_extent extent = {.bytes = sizeof *scale,
                            .dtype = DDP_FLOAT32,
                            .device_type = place.device_type,
                            .device_index = place.device_index};
    memcpy((void *)&extent.data, (const void *)&scale, sizeof scale); /* DLPack has no const */
    return memory_new(extent, release_capsule, Py_NewRef(PyTuple_GetItem(arguments, 0)));
}

static PyObject *update_on_device(PyObject *module, PyObject *arguments) {
    (void)module;
    ddp_scaler *scaler = NULL;
    PyObject *statistics = NULL;
    PyObject *device = NULL;
    PyObject *stream = NULL;
    placement place = {0};
    array held = {0};
    ddp_call_options options = {0};
    bool ok =
        PyArg_ParseTuple(arguments, "O&OOO", read_handle, &scaler, &statistics, &device, &stream) &&
        placement_read(&place, device, absent_if_none(stream)) &&
        statistics_hold(&held, statistics, ARRAY_READ, &place);
    placement_apply(&place, &options);
    ok = ok && error_check(lib.ddp_scaler_update_on_device(scaler, held.data, &options));
    array_release(&held);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *save(PyObject *module, PyObject *capsule) {
    (void)module;
    ddp_scaler *scaler = NULL;
    size_t bytes = 0;
    if (!read_handle(capsule, (void *)&scaler) ||
        !error_check(lib.ddp_scaler_save(scaler, NULL, 0, &bytes)))
        return NULL;
    PyObject *saved = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    if (saved && !error_check(lib.ddp_scaler_save(scaler, PyBytes_AsString(saved), bytes, &bytes)))
        Py_CLEAR(saved);
    return saved;
}

static PyObject *load(PyObject *module, PyObject *arguments) {
    (void)module;
    ddp_scaler *scaler = NULL;
    const char *saved = NULL;
    Py_ssize_t bytes = 0;
    bool ok = PyArg_ParseTuple(arguments, "O&y#", read_handle, &scaler, &saved, &bytes) &&
              error_check(lib.ddp_scaler_load(scaler, saved, (size_t)bytes));
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {{"scaler_create", create, METH_NOARGS, NULL},
                                  {"scaler_get", get, METH_O, NULL},
                                  {"scaler_set", set, METH_VARARGS, NULL},
                                  {"scaler_update", update, METH_VARARGS, NULL},
                                  {"scaler_move", move, METH_VARARGS, NULL},
                                  {"scaler_update_on_device", update_on_device, METH_VARARGS, NULL},
                                  {"scaler_save", save, METH_O, NULL},
                                  {"scaler_load", load, METH_VARARGS, NULL},
                                  {0}};

bool scaler_init(PyObject *module) { return PyModule_AddFunctions(module, functions) == 0; }
