/* The methods of libddp.Buckets for what a finished step has left. */
#ifndef DDP_PYTHON_OUTCOME_H
#define DDP_PYTHON_OUTCOME_H

#include "buckets_object.h"

PyObject *outcome_result(buckets *self, PyObject *unused);
PyObject *outcome_peek(buckets *self, PyObject *unused);
PyObject *outcome_statistics(buckets *self, PyObject *unused);
PyObject *outcome_device_statistics(buckets *self, PyObject *unused);
PyObject *outcome_clip(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords);
PyObject *outcome_residual(buckets *self, PyObject *argument);

#endif
