/* libddp.Memory: the library's memory behind DLPack, and the buffer protocol on the host or
 * __cuda_array_interface__ on a device. */
#ifndef DDP_PYTHON_MEMORY_H
#define DDP_PYTHON_MEMORY_H

#include "common.h"

typedef struct memory_extent {
    void *data;
    size_t bytes;
    ddp_dtype dtype; /* may be 0 */
    ddp_device_type device_type;
    int32_t device_index;
    void *stream; /* as in ddp_region */
} memory_extent;

bool memory_init(PyObject *module);

/* Calls release(owner) when the last view is gone, or at once if it fails. */
PyObject *memory_new(memory_extent extent, void (*release)(void *owner), void *owner);

/* Null, with no exception, if the object is not a Memory. */
const memory_extent *memory_extent_of(PyObject *object);

#endif
