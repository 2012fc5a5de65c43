#include "insight.h"

#include "arguments.h"
#include "errors.h"
#include "library.h"
#include "records.h"
#include "waiting.h"

typedef unsigned long long whole; /* the "K" of Py_BuildValue */

PyObject *insight_failure(communicator *self, PyObject *unused) {
    (void)unused;
    ddp_failure found = {.struct_size = sizeof found};
    if (!communicator_check(self) || !error_check(lib.ddp_comm_failure(self->handle, &found))) {
        return NULL;
    }
    if (found.status == DDP_OK) Py_RETURN_NONE;
    PyObject *operation = text_from_library(found.operation);
    PyObject *message = operation ? text_from_library(found.message) : NULL;
    return record_new("Failure", "(iiKNN)", found.status, found.rank, (whole)found.number,
                      operation, message);
}

PyObject *insight_counters(communicator *self, PyObject *unused) {
    (void)unused;
    ddp_counters totals = {.struct_size = sizeof totals};
    if (!communicator_check(self) || !error_check(lib.ddp_comm_counters(self->handle, &totals))) {
        return NULL;
    }
    return record_new("Counters", "(KKKKKdddii)", (whole)totals.operations,
                      (whole)totals.bytes_read, (whole)totals.bytes_written,
                      (whole)totals.network_bytes_sent, (whole)totals.network_bytes_received,
                      totals.seconds_waiting, totals.seconds_overlapped, totals.seconds_for_slowest,
                      totals.slowest_rank, totals.running);
}

static PyObject *operation_record(const ddp_operation *entry) {
    return record_new("Operation", "(sKKKddissiiiN)", entry->name, (whole)entry->number,
                      (whole)entry->bucket_set, (whole)entry->count, entry->start, entry->seconds,
                      entry->status, lib.ddp_dtype_name(entry->dtype), op_name(entry->op),
                      entry->peer, entry->tag, entry->communicator,
                      text_from_library(entry->label));
}

PyObject *insight_history(communicator *self, PyObject *unused) {
    (void)unused;
    size_t count = 0;
    if (!communicator_check(self) ||
        !error_check(lib.ddp_comm_history(self->handle, NULL, 0, &count))) {
        return NULL;
    }
    ddp_operation *entries = calloc(count + 1, sizeof *entries);
    if (!entries) return PyErr_NoMemory();
    entries->struct_size = sizeof *entries;
    bool ok = error_check(lib.ddp_comm_history(self->handle, entries, count + 1, &count));
    PyObject *history = ok ? PyList_New((Py_ssize_t)count) : NULL;
    for (size_t i = 0; history && i < count; i++) {
        PyObject *record = operation_record(&entries[i]);
        if (!record || PyList_SetItem(history, (Py_ssize_t)i, record) < 0) Py_CLEAR(history);
    }
    free(entries);
    return history;
}

PyObject *insight_write_timeline(communicator *self, PyObject *path) {
    PyObject *encoded = NULL;
    if (!PyUnicode_FSConverter(path, (void *)&encoded)) {
        argument_refuse(path, "path", "the path of a file");
        return NULL;
    }
    bool ok = communicator_check(self);
    if (ok) {
        ddp_comm *handle = self->handle;
        const char *text = PyBytes_AsString(encoded);
        waiting wait;
        self->calls++;
        waiting_begin(&wait);
        ok = waiting_end(&wait, lib.ddp_comm_write_timeline(handle, text));
        self->calls--;
    }
    Py_DECREF(encoded);
    return ok ? Py_NewRef(Py_None) : NULL;
}
