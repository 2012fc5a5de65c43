/* The collective methods of libddp.Communicator. */
#ifndef DDP_PYTHON_COLLECTIVES_H
#define DDP_PYTHON_COLLECTIVES_H

#include "communicator.h"

PyObject *collective_allreduce(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                               PyObject *keywords);
PyObject *collective_broadcast(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                               PyObject *keywords);
PyObject *collective_allgather(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                               PyObject *keywords);
PyObject *collective_barrier(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                             PyObject *keywords);

#endif
