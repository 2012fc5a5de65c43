#include "recovery.h"

#include "arguments.h"
#include "library.h"
#include "records.h"
#include "tensor_list.h"
#include "waiting.h"

PyObject *recovery_shrink(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                          PyObject *keywords) {
    static const signature shape = {"shrink", 0, 1, {"progress", "timeout"}};
    PyObject *values[2] = {0};
    int64_t progress = 0;
    double timeout = 0;
    bool ok = arguments_sort(&shape, arguments, count, keywords, values) &&
              argument_integer(values[0], "progress", INT64_MIN, INT64_MAX, &progress) &&
              argument_timeout(values[1], &timeout);
    communicator *shrunk = ok ? communicator_new() : NULL;
    if (!shrunk) return NULL;
    int32_t furthest = 0;
    ddp_comm *failed = self->handle;
    ok = communicator_check(self);
    if (ok) {
        waiting wait;
        self->calls++;
        waiting_begin(&wait);
        ok = waiting_end(
            &wait, lib.ddp_comm_shrink(failed, progress, timeout, &shrunk->handle, &furthest));
        self->calls--;
    }
    if (!communicator_publish(shrunk, ok)) return NULL;
    self->successor = shrunk;
    if (self->owes_stop) Py_DECREF(recovery_request_stop(shrunk, NULL));
    return record_new("Shrunk", "(Oi)", shrunk, furthest);
}

/* Signal handlers call it, at any moment, so it refuses nothing. */
PyObject *recovery_request_stop(communicator *self, PyObject *unused) {
    (void)unused;
    while (self->successor) self = self->successor;
    self->owes_stop = true;
    lib.ddp_comm_request_stop(self->handle);
    Py_RETURN_NONE;
}

PyObject *recovery_should_stop(communicator *self, PyObject *unused) {
    (void)unused;
    if (!communicator_check(self)) return NULL;
    ddp_comm *handle = self->handle;
    int32_t requester = -1;
    waiting wait;
    self->calls++;
    waiting_begin(&wait);
    bool ok = waiting_end(&wait, lib.ddp_comm_should_stop(handle, &requester));
    self->calls--;
    if (!ok) return NULL;
    if (requester >= 0) self->owes_stop = false;
    return PyBool_FromLong(requester >= 0);
}

static PyObject *call_python(const char *module, const char *name, PyObject *first,
                             PyObject *second) {
    PyObject *function = import_from(module, name);
    PyObject *result =
        function ? PyObject_CallFunctionObjArgs(function, first, second, NULL) : NULL;
    Py_XDECREF(function);
    return result;
}

PyObject *recovery_stop_on_signal(communicator *self, PyObject *signals) {
    if (!communicator_check(self)) return NULL;
    return call_python("libddp._signals", "stop_on_signal", &self->base, signals);
}

PyObject *recovery_rank_zero_first(communicator *self, PyObject *unused) {
    (void)unused;
    return call_python("libddp._turns", "rank_zero_first", &self->base, NULL);
}

static bool compare_replicas(communicator *self, const ddp_tensor *tensors, size_t count) {
    if (!communicator_check(self)) return false;
    ddp_comm *handle = self->handle;
    waiting wait;
    self->calls++;
    waiting_begin(&wait);
    bool ok = waiting_end(&wait, lib.ddp_check_replicas(handle, tensors, count));
    self->calls--;
    return ok;
}

PyObject *recovery_check_replicas(communicator *self, PyObject *arrays) {
    tensor_list list = {0};
    bool ok = tensor_list_hold(&list, arrays, "arrays", ARRAY_READ, DDP_UINT8, NULL);
    if (!ok) communicator_refuse(self);
    ok = ok && compare_replicas(self, list.tensors, list.count);
    tensor_list_release(&list);
    return ok ? Py_NewRef(Py_None) : NULL;
}
