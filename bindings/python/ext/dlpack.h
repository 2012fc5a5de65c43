/* Arrays that have __dlpack__, such as torch's tensors. */
#ifndef DDP_PYTHON_DLPACK_H
#define DDP_PYTHON_DLPACK_H

#include "array.h"

bool dlpack_init(void);

/* An object without __dlpack__ is tried with cuda_array_hold. */
bool dlpack_hold(array *held, PyObject *object, const char *name, placement *place);

#endif
