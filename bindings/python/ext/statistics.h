/* libddp.Statistics, to and from its struct. */
#ifndef DDP_PYTHON_STATISTICS_H
#define DDP_PYTHON_STATISTICS_H

#include "array.h"
#include "communicator.h"

PyObject *statistics_to_python(const ddp_statistics *statistics);
bool statistics_from_python(PyObject *argument, ddp_statistics *statistics);

/* Holds an array of a device that has room for a ddp_device_statistics. As array_hold. */
bool statistics_hold(array *held, PyObject *argument, array_access access, placement *place);

/* Reads `by`, which is 2, infinity or "value". */
bool statistics_read_clip(PyObject *by, ddp_clip *kind);

/* Communicator.combine_statistics. */
PyObject *statistics_combine(communicator *self, PyObject *argument);

#endif
