/* The methods of libddp.Buckets for a set that holds parameters. */
#ifndef DDP_PYTHON_HELD_PARAMETERS_H
#define DDP_PYTHON_HELD_PARAMETERS_H

#include "buckets_object.h"

/* Reads the arguments of Buckets() with these names, which are null if they were not given. */
bool held_read_strategy(PyObject *strategy, PyObject *staleness, ddp_buckets_options *options);

PyObject *held_parameter(buckets *self, PyObject *argument);
PyObject *held_shard(buckets *self, PyObject *argument);
PyObject *held_state_bytes(buckets *self, void *unused);
PyObject *held_update(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                      PyObject *keywords);
PyObject *held_gather_state(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                            PyObject *keywords);
PyObject *held_load_state(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                          PyObject *keywords);

#endif
