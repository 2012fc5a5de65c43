/* A Python key-value store as a ddp_store. */
#ifndef DDP_PYTHON_STORE_H
#define DDP_PYTHON_STORE_H

#include "common.h"

/* The object is borrowed. The functions may run only between waiting_begin and waiting_end. */
bool store_wrap(PyObject *object, ddp_store *store);

#endif
