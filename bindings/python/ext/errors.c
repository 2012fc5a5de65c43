#include "errors.h"

#include "library.h"

static PyObject *error_for_status;

bool errors_init(void) {
    error_for_status = import_from("libddp._errors", "error_for_status");
    return error_for_status != NULL;
}

static PyObject *error_from_text(ddp_status status, PyObject *message) {
    return PyObject_CallFunction(error_for_status, "iN", status, message);
}

PyObject *error_new(ddp_status status, const char *message) {
    return error_from_text(status, text_from_library(message));
}

static bool raise_with_cause(PyObject *error, PyObject *cause) {
    if (!error) {
        Py_XDECREF(cause);
        return false;
    }
    if (cause) PyException_SetCause(error, cause);
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_DECREF(error);
    return false;
}

bool error_fail(ddp_status status, const char *format, ...) {
    PyObject *cause = error_take();
    va_list arguments;
    va_start(arguments, format);
    PyObject *message = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    return raise_with_cause(error_from_text(status, message), cause);
}

bool error_fail_forked(void) {
    return error_fail(DDP_ERROR_FORKED,
                      "This handle belongs to the parent of this forked process. Use it there.");
}

bool error_fail_from_library(ddp_status status) {
    PyObject *cause = error_take();
    return raise_with_cause(error_new(status, lib.ddp_last_error()), cause);
}

PyObject *error_take(void) {
    PyObject *type = NULL;
    PyObject *error = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    if (!type) return NULL;
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_DECREF(type);
    Py_XDECREF(traceback);
    return error;
}

void error_restore(PyObject *error) {
    if (!error) return;
    PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(error)), error, PyException_GetTraceback(error));
}

void error_report_unraisable(PyObject *error) {
    if (!error) return;
    PyObject *current = error_take();
    error_restore(error);
    PyErr_WriteUnraisable(NULL);
    error_restore(current);
}
