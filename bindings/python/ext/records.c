#include "records.h"

static PyObject *records;

bool records_init(void) {
    records = PyImport_ImportModule("libddp._records");
    return records != NULL;
}

PyObject *record_new(const char *type_name, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    PyObject *fields = Py_VaBuildValue(format, arguments);
    va_end(arguments);
    PyObject *type = fields ? PyObject_GetAttrString(records, type_name) : NULL;
    PyObject *record = type ? PyObject_CallObject(type, fields) : NULL;
    Py_XDECREF(type);
    Py_XDECREF(fields);
    return record;
}
