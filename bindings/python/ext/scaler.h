/* The module's functions on a ddp_scaler in a capsule, which libddp.LossScaler wraps. */
#ifndef DDP_PYTHON_SCALER_H
#define DDP_PYTHON_SCALER_H

#include "common.h"

bool scaler_init(PyObject *module);

#endif
