#include "buffer.h"

#include "errors.h"

static bool refuse_byte_order(const char *name) {
    return error_fail(DDP_ERROR_ARGUMENT,
                      "%s is not in this machine's byte order. Convert it, for example with "
                      "x.astype(x.dtype.newbyteorder('=')).",
                      name);
}

static bool refuse_pointers(const char *name) {
    return error_fail(DDP_ERROR_ARGUMENT,
                      "%s holds references to objects, which mean nothing in another process. "
                      "Pass numbers, or pickle the objects to bytes.",
                      name);
}

/* A format is that of the struct module, with records whose field names stand between colons. */
static bool check_format(const char *format, const char *name) {
    bool in_field_name = false;
    for (const char *code = format; *code; code++) {
        if (*code == ':') in_field_name = !in_field_name;
        if (in_field_name) continue;
        if (*code == 'O') return refuse_pointers(name);
        bool foreign = PY_LITTLE_ENDIAN ? *code == '>' || *code == '!' : *code == '<';
        if (foreign) return refuse_byte_order(name);
    }
    return true;
}

static element_kind kind_of_format(const char *format) {
    if (*format && strchr("@=<>!^", *format)) format++;
    if (*format == 'Z') return ELEMENT_COMPLEX;
    if (!format[0] || format[1]) return ELEMENT_OTHER;
    if (strchr("fdeg", *format)) return ELEMENT_FLOAT;
    if (strchr("bhilqn", *format)) return ELEMENT_INT;
    if (strchr("BHILQN", *format)) return ELEMENT_UINT;
    return *format == '?' ? ELEMENT_BOOL : ELEMENT_OTHER;
}

static bool attribute_is(PyObject *object, const char *name, PyObject *expected) {
    PyObject *value = PyObject_GetAttrString(object, name);
    bool equal = value && PyObject_RichCompareBool(value, expected, Py_EQ) > 0;
    Py_XDECREF(value);
    PyErr_Clear();
    return equal;
}

static bool hold_by_numpy_dtype(array *held, PyObject *object, PyObject *dtype, const char *name) {
    if (!attribute_is(dtype, "hasobject", Py_False)) return refuse_pointers(name);
    if (!attribute_is(dtype, "isnative", Py_True)) return refuse_byte_order(name);
    if (PyObject_GetBuffer(object, &held->view, PyBUF_STRIDES) < 0) {
        return array_fail_to_export(name);
    }
    PyObject *bfloat16 = PyUnicode_FromString("bfloat16");
    if (!bfloat16) return false;
    element_kind kind = attribute_is(dtype, "name", bfloat16) ? ELEMENT_BFLOAT : ELEMENT_OTHER;
    Py_DECREF(bfloat16);
    array_set_type(held, kind, (size_t)held->view.itemsize);
    return true;
}

/* NumPy refuses to export a type that has no format, such as a date or ml_dtypes' bfloat16. */
static bool hold_without_format(array *held, PyObject *object, const char *name) {
    if (!PyErr_ExceptionMatches(PyExc_ValueError)) return array_fail_to_export(name);
    PyObject *refusal = error_take();
    PyObject *dtype = PyObject_GetAttrString(object, "dtype");
    if (!dtype) {
        error_restore(refusal);
        return array_fail_to_export(name);
    }
    Py_DECREF(refusal);
    bool ok = hold_by_numpy_dtype(held, object, dtype, name);
    Py_DECREF(dtype);
    return ok;
}

bool buffer_hold(array *held, PyObject *object, const char *name) {
    Py_buffer *view = &held->view;
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO) == 0) {
        const char *format = view->format ? view->format : "B";
        if (!check_format(format, name)) return false;
        array_set_type(held, kind_of_format(format), (size_t)view->itemsize);
    } else if (!hold_without_format(held, object, name)) {
        return false;
    }
    held->data = view->buf;
    held->bytes = (size_t)view->len;
    held->read_only = view->readonly;
    held->contiguous = PyBuffer_IsContiguous(view, 'C');
    return true;
}
