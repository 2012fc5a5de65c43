/* The module's functions on a ddp_scaler in a capsule, which libddp.LossScaler wraps. */
#ifndef DDP_PYTHON_SCALER_H
#define DDP_PYTHON_SCALER_H

#include "common.h"

bool scaler_init(PyObject *module);

/* Reads a LossScaler, which may be absent. The handle lives as long as *capsule, a new reference.
 */
bool scaler_hold(PyObject *argument, const char *name, PyObject **capsule,
                 const ddp_scaler **handle);

#endif
