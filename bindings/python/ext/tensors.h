/* The module's functions that scale, cast, measure and clip lists of arrays. */
#ifndef DDP_PYTHON_TENSORS_H
#define DDP_PYTHON_TENSORS_H

#include "common.h"

bool tensors_init(PyObject *module);

#endif
