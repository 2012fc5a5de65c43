/* The methods of libddp.Communicator that stop a job, check it, or carry it on after a failure. */
#ifndef DDP_PYTHON_RECOVERY_H
#define DDP_PYTHON_RECOVERY_H

#include "communicator.h"

PyObject *recovery_shrink(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                          PyObject *keywords);
PyObject *recovery_request_stop(communicator *self, PyObject *unused);
PyObject *recovery_should_stop(communicator *self, PyObject *unused);
PyObject *recovery_stop_on_signal(communicator *self, PyObject *signals);
PyObject *recovery_rank_zero_first(communicator *self, PyObject *unused);
PyObject *recovery_check_replicas(communicator *self, PyObject *arrays);

#endif
