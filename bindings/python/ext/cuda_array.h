/* Arrays that have __cuda_array_interface__. */
#ifndef DDP_PYTHON_CUDA_ARRAY_H
#define DDP_PYTHON_CUDA_ARRAY_H

#include "array.h"

/* The protocol names no device, so the array counts as lying on the call's, or else on device 0. */
bool cuda_array_hold(array *held, PyObject *object, const char *name, placement *place);

/* These two set no exception, and keep the current one. */
bool cuda_array_is_on_device(PyObject *object);
bool cuda_array_find_stream(PyObject *object, void **stream);

#endif
