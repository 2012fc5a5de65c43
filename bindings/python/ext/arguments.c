#include "arguments.h"

#include <math.h>

#include "errors.h"
#include "library.h"

static bool sort_keyword(const signature *shape, PyObject *keyword, PyObject *value,
                         PyObject **values) {
    const char *text = PyUnicode_AsUTF8AndSize(keyword, NULL);
    if (!text) return false;
    for (int i = 0; shape->names[i]; i++) {
        if (strcmp(text, shape->names[i]) != 0) continue;
        if (values[i]) {
            PyErr_Format(PyExc_TypeError, "%s() got two values for %R", shape->function, keyword);
            return false;
        }
        values[i] = value;
        return true;
    }
    PyErr_Format(PyExc_TypeError, "%s() has no argument %R", shape->function, keyword);
    return false;
}

bool arguments_sort(const signature *shape, PyObject *const *arguments, Py_ssize_t count,
                    PyObject *keywords, PyObject **values) {
    if (count > shape->positional) {
        PyErr_Format(PyExc_TypeError, "%s() takes at most %d positional arguments, not %zd",
                     shape->function, shape->positional, count);
        return false;
    }
    for (Py_ssize_t i = 0; i < count; i++) values[i] = arguments[i];
    Py_ssize_t keyword_count = keywords ? PyTuple_Size(keywords) : 0;
    for (Py_ssize_t i = 0; i < keyword_count; i++) {
        PyObject *keyword = PyTuple_GetItem(keywords, i);
        if (!sort_keyword(shape, keyword, arguments[count + i], values)) return false;
    }
    for (int i = 0; shape->names[i]; i++) {
        if (i >= shape->required) {
            values[i] = absent_if_none(values[i]);
        } else if (!values[i]) {
            PyErr_Format(PyExc_TypeError, "%s() needs the argument '%s'", shape->function,
                         shape->names[i]);
            return false;
        }
    }
    return true;
}

bool argument_refuse(PyObject *argument, const char *name, const char *expected) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
    PyErr_Clear();
    return error_fail(DDP_ERROR_ARGUMENT, "%s is %.80R. Pass %s.", name, argument, expected);
}

bool argument_integer(PyObject *argument, const char *name, int64_t least, int64_t most,
                      int64_t *value) {
    if (!argument) return true;
    long long number = PyLong_AsLongLong(argument);
    if ((number == -1 && PyErr_Occurred()) || number < least || number > most) {
        char expected[80];
        (void)snprintf(expected, sizeof expected, "a whole number from %lld to %lld",
                       (long long)least, (long long)most);
        return argument_refuse(argument, name, expected);
    }
    *value = number;
    return true;
}

/* The library knows the range, and says it in its message. */
bool argument_index(PyObject *argument, const char *name, int32_t *value) {
    if (!argument) return true;
    long long number = PyLong_AsLongLong(argument);
    if ((number == -1 && PyErr_Occurred()) || number < INT32_MIN || number > INT32_MAX) {
        return argument_refuse(argument, name, "a whole number that fits in 32 bits");
    }
    *value = (int32_t)number;
    return true;
}

bool argument_size(PyObject *argument, const char *name, size_t least, size_t *value) {
    int64_t number = (int64_t)*value;
    if (!argument_integer(argument, name, (int64_t)least, PY_SSIZE_T_MAX, &number)) return false;
    *value = (size_t)number;
    return true;
}

bool argument_number(PyObject *argument, const char *name, double *value) {
    if (!argument) return true;
    *value = PyFloat_AsDouble(argument);
    return *value != -1.0 || !PyErr_Occurred() || argument_refuse(argument, name, "a number");
}

bool argument_timeout(PyObject *argument, double *value) {
    const double thirty_years = 1e9;
    if (!argument) return true;
    if (!argument_number(argument, "timeout", value)) return false;
    if (*value > thirty_years && !isinf(*value)) *value = thirty_years;
    return *value > 0 ||
           argument_refuse(argument, "timeout", "seconds above 0, or None for the default");
}

bool argument_flag(PyObject *argument, bool *value) {
    if (!argument) return true;
    int truth = PyObject_IsTrue(argument);
    *value = truth > 0;
    return truth >= 0;
}

bool argument_callable(PyObject *argument, const char *name) {
    return !argument || PyCallable_Check(argument) || argument_refuse(argument, name, "a function");
}

bool argument_text(PyObject *argument, const char *name, const char **value) {
    if (!argument) return true;
    Py_ssize_t length = 0;
    *value = PyUnicode_AsUTF8AndSize(argument, &length);
    return (*value && strlen(*value) == (size_t)length) ||
           argument_refuse(argument, name, "a str of valid Unicode without null characters");
}

const char *op_name(ddp_op op) {
    static const char *const names[] = {[DDP_SUM] = "sum",
                                        [DDP_AVG] = "avg",
                                        [DDP_PROD] = "prod",
                                        [DDP_MIN] = "min",
                                        [DDP_MAX] = "max",
                                        [DDP_BIT_AND] = "bit_and",
                                        [DDP_BIT_OR] = "bit_or",
                                        [DDP_BIT_XOR] = "bit_xor",
                                        [DDP_LOGICAL_AND] = "logical_and",
                                        [DDP_LOGICAL_OR] = "logical_or",
                                        [DDP_LOGICAL_XOR] = "logical_xor"};
    return op >= DDP_SUM && op <= DDP_LOGICAL_XOR ? names[op] : NULL;
}

bool argument_op(PyObject *argument, ddp_op *value) {
    if (!argument) return true;
    for (ddp_op op = DDP_SUM; op <= DDP_LOGICAL_XOR && PyUnicode_Check(argument); op++) {
        if (PyUnicode_CompareWithASCIIString(argument, op_name(op)) != 0) continue;
        *value = op;
        return true;
    }
    return argument_refuse(argument, "op",
                           "'sum', 'avg', 'prod', 'min' or 'max', or for integers 'bit_and', "
                           "'bit_or', 'bit_xor', 'logical_and', 'logical_or' or 'logical_xor'");
}

ddp_dtype dtype_from_name(const char *name) {
    for (ddp_dtype dtype = DDP_FLOAT32; dtype <= DDP_INT64; dtype++) {
        if (strcmp(name, lib.ddp_dtype_name(dtype)) == 0) return dtype;
    }
    return 0;
}

bool argument_dtype(PyObject *argument, ddp_dtype *value) {
    if (!argument) return true;
    const char *name = NULL;
    *value = argument_text(argument, "dtype", &name) ? dtype_from_name(name) : 0;
    return *value || argument_refuse(argument, "dtype", "one of these as a str: " DTYPE_NAMES);
}
