/* Python arguments as C values. Each converter leaves *value alone if the argument is absent. */
#ifndef DDP_PYTHON_ARGUMENTS_H
#define DDP_PYTHON_ARGUMENTS_H

#include "common.h"

enum { MOST_PARAMETERS = 12 };

typedef struct signature {
    const char *function;
    int required;
    int positional;
    const char *names[MOST_PARAMETERS + 1];
} signature;

/* Sorts the arguments of a METH_FASTCALL call into `values`, which starts as nulls. An optional
 * argument that is None counts as absent. */
bool arguments_sort(const signature *shape, PyObject *const *arguments, Py_ssize_t count,
                    PyObject *keywords, PyObject **values);

static inline PyObject *absent_if_none(PyObject *argument) {
    return argument == Py_None ? NULL : argument;
}

/* Fails with "NAME is ARGUMENT. Pass EXPECTED.", in place of any exception but the likes of Ctrl-C.
 */
bool argument_refuse(PyObject *argument, const char *name, const char *expected);

bool argument_integer(PyObject *argument, const char *name, int64_t least, int64_t most,
                      int64_t *value);
bool argument_index(PyObject *argument, const char *name, int32_t *value);
bool argument_size(PyObject *argument, const char *name, size_t least, size_t *value);
bool argument_number(PyObject *argument, const char *name, double *value);
bool argument_timeout(PyObject *argument, double *value);
bool argument_flag(PyObject *argument, bool *value);
bool argument_callable(PyObject *argument, const char *name);
bool argument_op(PyObject *argument, ddp_op *value);
bool argument_dtype(PyObject *argument, ddp_dtype *value);

/* The text lives as long as the argument. */
bool argument_text(PyObject *argument, const char *name, const char **value);

/* Zero for a name that the library does not know. Sets no exception. */
ddp_dtype dtype_from_name(const char *name);

/* Null for an op that the library does not know. */
const char *op_name(ddp_op op);

#define DTYPE_NAMES "float32, float64, float16, bfloat16, int8, uint8, int32 or int64"

#endif
