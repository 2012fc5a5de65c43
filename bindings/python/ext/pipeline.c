#include "pipeline.h"

#include "arguments.h"
#include "errors.h"
#include "library.h"

/* One more than `count`, which the library has yet to check. Sets an exception if null. */
static void *allocate(int64_t count, size_t size) {
    void *made = PyMem_Calloc(count > 0 ? (size_t)count + 1 : 1, size);
    if (!made) PyErr_NoMemory();
    return made;
}

/* Takes the reference to the item, which may be null. */
static void set_or_clear(PyObject **list, size_t index, PyObject *item) {
    if (!item || PyList_SetItem(*list, (Py_ssize_t)index, item) < 0) Py_CLEAR(*list);
}

static PyObject *list_bounds(const size_t *bounds, int32_t parts) {
    PyObject *list = PyList_New((Py_ssize_t)parts + 1);
    for (size_t i = 0; list && i <= (size_t)parts; i++)
        set_or_clear(&list, i, PyLong_FromSize_t(bounds[i]));
    return list;
}

static PyObject *schedule(PyObject *module, PyObject *arguments) {
    (void)module;
    ddp_schedule kind = 0;
    PyObject *given[3];
    int32_t stages = 0;
    int32_t stage = 0;
    int32_t micro_batches = 0;
    size_t count = 0;
    if (!PyArg_ParseTuple(arguments, "iOOO", &kind, &given[0], &given[1], &given[2]) ||
        !argument_index(given[0], "stages", &stages) ||
        !argument_index(given[1], "stage", &stage) ||
        !argument_index(given[2], "micro_batches", &micro_batches) ||
        !error_check(
            lib.ddp_pipeline_schedule(kind, stages, stage, micro_batches, NULL, 0, &count))) {
        return NULL;
    }
    ddp_action *actions = allocate((int64_t)count, sizeof *actions);
    if (!actions) return NULL;
    actions->struct_size = sizeof *actions;
    bool ok = error_check(
        lib.ddp_pipeline_schedule(kind, stages, stage, micro_batches, actions, count, &count));
    PyObject *list = ok ? PyList_New((Py_ssize_t)count) : NULL;
    for (size_t i = 0; list && i < count; i++)
        set_or_clear(&list, i, Py_BuildValue("(ii)", actions[i].kind, actions[i].micro_batch));
    PyMem_Free(actions);
    return list;
}

static PyObject *split_batch(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *given[2];
    size_t samples = 0;
    int32_t most = 0;
    if (!PyArg_ParseTuple(arguments, "OO", &given[0], &given[1]) ||
        !argument_size(given[0], "samples", 0, &samples) ||
        !argument_index(given[1], "micro_batches", &most)) {
        return NULL;
    }
    int32_t count = 0;
    size_t *bounds = allocate(most, sizeof *bounds);
    bool ok = bounds && error_check(lib.ddp_pipeline_split_batch(samples, most, bounds, &count));
    PyObject *list = ok ? list_bounds(bounds, count) : NULL;
    PyMem_Free(bounds);
    return list;
}

static bool read_costs(PyObject *list, Py_ssize_t layers, double *costs) {
    for (Py_ssize_t i = 0; i < layers; i++) {
        PyObject *cost = PyList_GetItem(list, i);
        if (!cost || !argument_number(cost, "A cost", &costs[i])) return false;
    }
    return true;
}

static PyObject *split_layers(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *given[2];
    int32_t stages = 0;
    if (!PyArg_ParseTuple(arguments, "O!O", &PyList_Type, &given[0], &given[1]) ||
        !argument_index(given[1], "stages", &stages)) {
        return NULL;
    }
    const Py_ssize_t layers = PyList_Size(given[0]);
    double *costs = allocate(layers, sizeof *costs);
    size_t *bounds = costs ? allocate(layers, sizeof *bounds) : NULL; /* a stage needs a layer */
    bool ok = bounds && read_costs(given[0], layers, costs) &&
              error_check(lib.ddp_pipeline_split_layers(costs, (size_t)layers, stages, bounds));
    PyObject *list = ok ? list_bounds(bounds, stages) : NULL;
    PyMem_Free(costs);
    PyMem_Free(bounds);
    return list;
}

static PyMethodDef functions[] = {{"pipeline_schedule", schedule, METH_VARARGS, NULL},
                                  {"pipeline_split_batch", split_batch, METH_VARARGS, NULL},
                                  {"pipeline_split_layers", split_layers, METH_VARARGS, NULL},
                                  {0}};

bool pipeline_init(PyObject *module) { return PyModule_AddFunctions(module, functions) == 0; }
