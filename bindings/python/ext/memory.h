/* libddp.Memory: the library's memory behind the buffer protocol. */
#ifndef DDP_PYTHON_MEMORY_H
#define DDP_PYTHON_MEMORY_H

#include "common.h"

bool memory_init(PyObject *module);

/* Calls release(owner) when the last view is gone, or at once if it fails. dtype may be 0. */
PyObject *memory_new(void *data, size_t bytes, ddp_dtype dtype, void (*release)(void *owner),
                     void *owner);

/* False, with no exception, if the object is not a Memory. */
bool memory_get_dtype(PyObject *object, ddp_dtype *dtype);

#endif
