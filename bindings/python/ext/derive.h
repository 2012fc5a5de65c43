/* The methods of libddp.Communicator that make other communicators, and tell where ranks are. */
#ifndef DDP_PYTHON_DERIVE_H
#define DDP_PYTHON_DERIVE_H

#include "communicator.h"

PyObject *derive_split(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords);
PyObject *derive_subset(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                        PyObject *keywords);
PyObject *derive_host(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                      PyObject *keywords);
PyObject *derive_job_rank(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                          PyObject *keywords);

#endif
