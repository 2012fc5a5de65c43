#include "store.h"

#include "errors.h"
#include "waiting.h"

static ddp_status set_value(void *user, const char *key, const void *value, size_t bytes) {
    if (!waiting_suspend()) return DDP_ERROR_SYSTEM;
    const char *method = PyObject_HasAttrString(user, "set") ? "set" : "__setitem__";
    Py_XDECREF(PyObject_CallMethod(user, method, "sy#", key, value, (Py_ssize_t)bytes));
    return waiting_resume() ? DDP_OK : DDP_ERROR_SYSTEM;
}

/* Null with no exception if the key is absent. */
static PyObject *look_up(PyObject *store, const char *key) {
    /* torch's stores wait in get until the key exists. */
    if (PyObject_HasAttrString(store, "check")) {
        PyObject *answer = PyObject_CallMethod(store, "check", "([s])", key);
        bool present = answer && PyObject_IsTrue(answer) > 0;
        Py_XDECREF(answer);
        if (!present) return NULL;
    }
    PyObject *value = PyObject_CallMethod(store, "get", "s", key);
    if (!value && PyErr_ExceptionMatches(PyExc_KeyError)) PyErr_Clear();
    if (value == Py_None) Py_CLEAR(value);
    return value;
}

static ddp_status get_value(void *user, const char *key, void *value, size_t capacity,
                            size_t *bytes) {
    if (!waiting_suspend()) return DDP_ERROR_SYSTEM;
    ddp_status status = DDP_PENDING;
    PyObject *found = look_up(user, key);
    Py_buffer view;
    if (found && PyObject_GetBuffer(found, &view, PyBUF_SIMPLE) == 0) {
        *bytes = (size_t)view.len;
        if (capacity) memcpy(value, view.buf, *bytes < capacity ? *bytes : capacity);
        PyBuffer_Release(&view);
        status = DDP_OK;
    } else if (found) {
        error_fail(DDP_ERROR_ARGUMENT,
                   "store.get('%s') gave %R. It must give the bytes that were set, or None.", key,
                   Py_TYPE(found));
    }
    Py_XDECREF(found);
    return waiting_resume() ? status : DDP_ERROR_SYSTEM;
}

bool store_wrap(PyObject *object, ddp_store *store) {
    *store = (ddp_store){
        .struct_size = sizeof *store, .user = object, .set = set_value, .get = get_value};
    bool can_set =
        PyObject_HasAttrString(object, "set") || PyObject_HasAttrString(object, "__setitem__");
    return (can_set && PyObject_HasAttrString(object, "get")) ||
           error_fail(DDP_ERROR_ARGUMENT,
                      "store is of %R. Pass a mapping, or an object with set(key, value) and "
                      "get(key).",
                      Py_TYPE(object));
}
