/* What the module and a Communicator offer for devices. */
#ifndef DDP_PYTHON_DEVICE_H
#define DDP_PYTHON_DEVICE_H

#include "communicator.h"

PyObject *device_info(PyObject *module, PyObject *unused);
PyObject *device_attach(communicator *self, PyObject *index);
PyObject *device_synchronize(communicator *self, PyObject *unused);
PyObject *device_get_transport(communicator *self, void *unused);

#endif
