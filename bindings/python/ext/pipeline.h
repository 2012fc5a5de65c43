/* The module's functions on plain numbers, which libddp.pipeline wraps. */
#ifndef DDP_PYTHON_PIPELINE_H
#define DDP_PYTHON_PIPELINE_H

#include "common.h"

bool pipeline_init(PyObject *module);

#endif
