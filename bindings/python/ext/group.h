/* libddp.Group: calls that are submitted together at the end of a `with` block. */
#ifndef DDP_PYTHON_GROUP_H
#define DDP_PYTHON_GROUP_H

#include "call.h"

bool group_init(PyObject *module);

/* Communicator.group */
PyObject *group_new(communicator *comm, PyObject *const *arguments, Py_ssize_t count,
                    PyObject *keywords);

/* Null arguments stand for a call that the current exception has refused. */
PyObject *group_add(PyObject *object, call_kind kind, const call_arguments *arguments);

#endif
