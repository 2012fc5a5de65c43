/* The functions under libddp.Sampler. */
#ifndef DDP_PYTHON_SAMPLER_H
#define DDP_PYTHON_SAMPLER_H

#include "common.h"

PyObject *sampler_steps(PyObject *module, PyObject *fields);
PyObject *sampler_batch(PyObject *module, PyObject *arguments);

#endif
