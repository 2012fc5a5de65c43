#include "server.h"

#include "arguments.h"
#include "errors.h"
#include "library.h"
#include "records.h"

static const char capsule_name[] = "libddp.server";

/* The server's thread may be waiting for the GIL, to log. */
static void destroy(PyObject *capsule) {
    ddp_server *server = PyCapsule_GetPointer(capsule, capsule_name);
    PyThreadState *thread = PyEval_SaveThread();
    lib.ddp_server_destroy(server);
    PyEval_RestoreThread(thread);
}

static PyObject *create(PyObject *module, PyObject *arguments) {
    (void)module;
    ddp_server_options options = {.struct_size = sizeof options};
    ddp_server *server = NULL;
    if (!PyArg_ParseTuple(arguments, "zz:Server", &options.address, &options.token) ||
        !waiting_check_not_in_signal_handler()) {
        return NULL;
    }
    waiting call;
    waiting_begin(&call);
    bool ok = waiting_end(&call, lib.ddp_server_create(&options, &server));
    PyObject *capsule = ok ? PyCapsule_New(server, capsule_name, destroy) : NULL;
    if (capsule) return Py_BuildValue("(Ns)", capsule, lib.ddp_server_address(server));
    lib.ddp_server_destroy(server);
    return NULL;
}

static PyObject *load(PyObject *module, PyObject *capsule) {
    (void)module;
    const ddp_server *server = PyCapsule_GetPointer(capsule, capsule_name);
    ddp_server_load found = {.struct_size = sizeof found};
    if (!server || !error_check(lib.ddp_server_get_load(server, &found))) return NULL;
    return record_new("ServerLoad", "(KKKKK)", (unsigned long long)found.open_sets,
                      (unsigned long long)found.served_sets,
                      (unsigned long long)found.bytes_received,
                      (unsigned long long)found.bytes_sent, (unsigned long long)found.state_bytes);
}

static PyMethodDef functions[] = {
    {"server_create", create, METH_VARARGS, NULL}, {"server_load", load, METH_O, NULL}, {0}};

bool server_init(PyObject *module) { return PyModule_AddFunctions(module, functions) == 0; }

bool server_read_shared(PyObject *argument, ddp_buckets_options *options) {
    size_t count = 0;
    if (!argument || argument == Py_None) return true;
    if (!argument_size(argument, "shared_servers", 0, &count)) return false;
    options->shared_servers = count == 0 ? -1 : count < INT32_MAX ? (int64_t)count : INT32_MAX;
    return true;
}

PyObject *server_settle(buckets *self, PyObject *unused) {
    (void)unused;
    set_call call;
    if (!buckets_call_begin(self, EXCLUSIVE, &call)) return NULL;
    ddp_status status = lib.ddp_buckets_settle(call.set->handle);
    return buckets_call_end(self, &call, status) ? Py_NewRef(Py_None) : NULL;
}

PyObject *server_lost_workers(buckets *self, void *unused) {
    (void)unused;
    if (!buckets_check_callable(self, EXCLUSIVE)) return NULL;
    size_t capacity = (size_t)lib.ddp_comm_size(self->comm->handle), count = 0;
    int32_t *ranks = calloc(capacity, sizeof *ranks);
    if (!ranks) return PyErr_NoMemory();
    bool ok = error_check(lib.ddp_buckets_lost_workers(self->set->handle, ranks, capacity, &count));
    PyObject *lost = ok ? PyTuple_New((Py_ssize_t)count) : NULL;
    for (size_t i = 0; lost && i < count; i++) {
        PyObject *rank = PyLong_FromLong(ranks[i]);
        if (!rank || PyTuple_SetItem(lost, (Py_ssize_t)i, rank) < 0) Py_CLEAR(lost);
    }
    free(ranks);
    return lost;
}
