/* Arrays that have Python's buffer protocol, NumPy's among them. */
#ifndef DDP_PYTHON_BUFFER_H
#define DDP_PYTHON_BUFFER_H

#include "array.h"

bool buffer_hold(array *held, PyObject *object, const char *name);

#endif
