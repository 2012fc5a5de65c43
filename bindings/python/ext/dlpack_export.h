/* The library's memory as a DLPack capsule. */
#ifndef DDP_PYTHON_DLPACK_EXPORT_H
#define DDP_PYTHON_DLPACK_EXPORT_H

#include "memory.h"

/* One dimension, of uint8 if the memory has no dtype. The consumer keeps `owner` alive. */
PyObject *dlpack_export(PyObject *owner, const memory_extent *extent, bool versioned);

#endif
