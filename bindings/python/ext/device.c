#include "device.h"

#include "library.h"
#include "placement.h"
#include "records.h"
#include "waiting.h"

PyObject *device_info(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    if (!waiting_check_not_in_signal_handler()) return NULL;
    ddp_device_info found = {.struct_size = sizeof found};
    waiting wait;
    waiting_begin(&wait);
    if (!waiting_end(&wait, lib.ddp_get_device_info(DDP_DEVICE_CUDA, &found))) return NULL;
    return record_new("DeviceInfo", "(iiiONNN)", found.device_count, found.driver_version,
                      found.transport_version, found.has_kernels ? Py_True : Py_False,
                      text_from_library(found.driver), text_from_library(found.transport),
                      text_from_library(found.kernels));
}

PyObject *device_attach(communicator *self, PyObject *index) {
    placement place = {0};
    if (!placement_read(&place, index, NULL)) {
        communicator_refuse(self);
        return NULL;
    }
    if (!communicator_check(self)) return NULL;
    ddp_comm *handle = self->handle;
    waiting wait;
    self->calls++;
    waiting_begin(&wait);
    bool ok = waiting_end(
        &wait, lib.ddp_comm_attach_device(handle, place.device_type, place.device_index));
    self->calls--;
    return ok ? Py_NewRef(Py_None) : NULL;
}

PyObject *device_synchronize(communicator *self, PyObject *unused) {
    (void)unused;
    if (!communicator_check(self)) return NULL;
    ddp_comm *handle = self->handle;
    waiting wait;
    self->calls++;
    waiting_begin(&wait);
    bool ok = waiting_end(&wait, lib.ddp_comm_synchronize(handle));
    self->calls--;
    return ok ? Py_NewRef(Py_None) : NULL;
}

PyObject *device_get_transport(communicator *self, void *unused) {
    (void)unused;
    if (!communicator_check(self)) return NULL;
    const char *name = lib.ddp_comm_device_transport(self->handle);
    return text_from_library(*name ? name : NULL);
}
