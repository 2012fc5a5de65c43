/* libddp._ext: the module's functions, its start and its end. */
#include "buckets.h"
#include "communicator.h"
#include "courier.h"
#include "device.h"
#include "dlpack.h"
#include "errors.h"
#include "fork.h"
#include "gate.h"
#include "group.h"
#include "library.h"
#include "log.h"
#include "memory.h"
#include "pipeline.h"
#include "records.h"
#include "sampler.h"
#include "scaler.h"
#include "server.h"
#include "tensors.h"
#include "waiting.h"
#include "work.h"

static PyObject *split_words(const char *text) {
    PyObject *line = text_from_library(text);
    PyObject *list = line ? PyUnicode_Split(line, NULL, -1) : NULL;
    PyObject *words = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(line);
    Py_XDECREF(list);
    return words;
}

static PyObject *info(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    ddp_info found = {.struct_size = sizeof found};
    if (!waiting_check_not_in_signal_handler() || !error_check(lib.ddp_get_info(&found))) {
        return NULL;
    }
    return record_new("Info", "(ssNNOOO)", found.version, found.kernels,
                      split_words(found.available_kernels), split_words(found.transports),
                      found.capabilities & DDP_CAPABILITY_SHARED_MEMORY ? Py_True : Py_False,
                      found.capabilities & DDP_CAPABILITY_UCX ? Py_True : Py_False,
                      found.capabilities & DDP_CAPABILITY_CUDA_KERNELS ? Py_True : Py_False);
}

static bool add_setting(PyObject *by_name, int32_t index) {
    ddp_setting found = {.struct_size = sizeof found};
    if (!error_check(lib.ddp_get_setting(index, &found))) return false;
    PyObject *setting = record_new("Setting", "(sNss)", found.name, text_from_library(found.value),
                                   found.default_value, found.meaning);
    bool added = setting && PyDict_SetItemString(by_name, found.name, setting) == 0;
    Py_XDECREF(setting);
    return added;
}

static PyObject *settings(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    PyObject *by_name = waiting_check_not_in_signal_handler() ? PyDict_New() : NULL;
    for (int32_t i = 0; by_name && i < lib.ddp_setting_count(); i++) {
        if (!add_setting(by_name, i)) Py_CLEAR(by_name);
    }
    return by_name;
}

/* Callbacks of pending work run while Python is still whole; then nothing more may enter it. */
static PyObject *shut_down(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    communicator_close_all();
    log_stop();
    gate_close();
    courier_drain();
    Py_RETURN_NONE;
}

static bool register_exit_handler(PyObject *module) {
    PyObject *atexit_module = PyImport_ImportModule("atexit");
    if (!atexit_module) return false;
    PyObject *result = PyObject_CallMethod(atexit_module, "register", "N",
                                           PyObject_GetAttrString(module, "shut_down"));
    Py_DECREF(atexit_module);
    Py_XDECREF(result);
    return result != NULL;
}

static PyMethodDef functions[] = {
    {"info", info, METH_NOARGS,
     "info()\n--\n\nThe loaded library's version, kernels and transports."},
    {"device_info", device_info, METH_NOARGS,
     "device_info()\n--\n\nWhat was found of CUDA and NCCL, or why nothing was. It initialises the "
     "driver, but creates no context."},
    {"settings", settings, METH_NOARGS,
     "settings()\n--\n\nEvery LIBDDP_* variable by name, with its value, default and meaning."},
    {"sampler_steps", sampler_steps, METH_O, "sampler_steps(fields, /)\n--\n\nSee Sampler."},
    {"sampler_batch", sampler_batch, METH_VARARGS,
     "sampler_batch(fields, step, rank, /)\n--\n\nSee Sampler."},
    {"shut_down", shut_down, METH_NOARGS, "shut_down()\n--\n\nFor the end of the process."},
    {0}};

PyMODINIT_FUNC PyInit__ext(void);

PyMODINIT_FUNC PyInit__ext(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "libddp._ext", .m_size = -1,
                                     .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    /* log_start imports logging, whose exit handler must be registered first in order to run last.
     */
    if (module && library_load(module) && errors_init() && records_init() && dlpack_init() &&
        placement_init() && pipeline_init(module) && memory_init(module) && work_init(module) &&
        communicator_init(module) && group_init(module) && buckets_init(module) &&
        tensors_init(module) && scaler_init(module) && server_init(module) && fork_init() &&
        log_start() && register_exit_handler(module)) {
        return module;
    }
    Py_XDECREF(module);
    return NULL;
}
