/* The methods of libddp.Communicator that show what a rank has done. */
#ifndef DDP_PYTHON_INSIGHT_H
#define DDP_PYTHON_INSIGHT_H

#include "communicator.h"

PyObject *insight_failure(communicator *self, PyObject *unused);
PyObject *insight_counters(communicator *self, PyObject *unused);
PyObject *insight_history(communicator *self, PyObject *unused);
PyObject *insight_write_timeline(communicator *self, PyObject *path);

#endif
