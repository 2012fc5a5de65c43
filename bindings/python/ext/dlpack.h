/* Arrays that have __dlpack__, such as torch's tensors. */
#ifndef DDP_PYTHON_DLPACK_H
#define DDP_PYTHON_DLPACK_H

#include "array.h"

bool dlpack_init(void);
bool dlpack_hold(array *held, PyObject *object, const char *name);

#endif
