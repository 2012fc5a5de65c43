/* libddp.Buckets. */
#ifndef DDP_PYTHON_BUCKETS_H
#define DDP_PYTHON_BUCKETS_H

#include "common.h"

bool buckets_init(PyObject *module);

#endif
