#include "communicator.h"

#include <structmember.h>

#include "arguments.h"
#include "collectives.h"
#include "courier.h"
#include "errors.h"
#include "fork.h"
#include "gate.h"
#include "library.h"
#include "memory.h"
#include "records.h"
#include "store.h"
#include "waiting.h"

PyTypeObject *communicator_type;
static communicator *all;
static bool exiting;

static void destroy_handle(void *handle) {
    waiting call;
    waiting_begin(&call);
    call.defers_signals = true;
    lib.ddp_comm_destroy(handle);
    waiting_end(&call, DDP_OK);
}

static bool is_inherited(const communicator *self) { return self->generation != fork_generation; }

static bool check_not_exiting(void) {
    return !exiting || error_fail(DDP_ERROR_STATE,
                                  "The interpreter is exiting and libddp has shut down. Import "
                                  "libddp before registering an exit handler that uses it.");
}

bool communicator_check(const communicator *self) {
    if (is_inherited(self)) return error_fail_forked();
    if (!self->closed) return waiting_check_not_in_signal_handler();
    return check_not_exiting() &&
           error_fail(DDP_ERROR_STATE, "The communicator is closed. Create a new one.");
}

void communicator_abort(communicator *self, const char *reason) {
    ddp_comm *handle = self->handle;
    if (!handle || is_inherited(self)) return;
    waiting call;
    self->calls++;
    waiting_begin(&call);
    call.defers_signals = true;
    lib.ddp_comm_abort(handle, reason);
    waiting_end(&call, DDP_OK);
    self->calls--;
}

void communicator_refuse(communicator *self) {
    PyObject *error = error_take();
    PyObject *text = PyObject_Str(error);
    const char *reason = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    PyErr_Clear();
    if (!self->closed && !waiting_is_in_signal_handler()) {
        lib.ddp_comm_refuse(self->handle,
                            reason && *reason ? reason : "Python raised an exception");
    }
    Py_XDECREF(text);
    error_restore(error);
}

/* Takes a reference. */
static void finish_closing(void *argument) {
    communicator *self = argument;
    if (self->calls > 0) communicator_abort(self, "it was closed while a call was in progress");
    while (self->calls > 0) pause_without_gil();
    ddp_comm *handle = self->handle;
    self->handle = NULL;
    if (handle) destroy_handle(handle);
    Py_DECREF(self);
}

static PyObject *close_communicator(communicator *self, PyObject *unused) {
    (void)unused;
    self->closed = true;
    if (!is_inherited(self)) courier_run_outside_callbacks(finish_closing, Py_NewRef(&self->base));
    Py_RETURN_NONE;
}

void communicator_close_all(void) {
    exiting = true;
    communicator *next = all;
    while (next) {
        if (next->handle && !is_inherited(next)) {
            next->closed = true;
            finish_closing(Py_NewRef(&next->base));
            next = all; /* other threads have run */
        } else {
            next = next->next;
        }
    }
}

static void dealloc(communicator *self) {
    communicator **link = &all;
    while (*link && *link != self) link = &(*link)->next;
    if (*link) *link = self->next;
    if (self->weak_references) PyObject_ClearWeakRefs(&self->base);
    if (self->handle && !is_inherited(self)) {
        courier_run_outside_callbacks(destroy_handle, self->handle);
    }
    object_free(self);
}

static bool read_options(PyObject *arguments, PyObject *keywords, ddp_comm_options *options,
                         ddp_store *store) {
    static char *names[] = {"rank", "size", "address", "store", "timeout", NULL};
    PyObject *rank = Py_None;
    PyObject *size = Py_None;
    PyObject *address = Py_None;
    PyObject *store_object = Py_None;
    PyObject *timeout = Py_None;
    int64_t rank_count = 0;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|$OOOOO:Communicator", names, &rank,
                                     &size, &address, &store_object, &timeout) ||
        !argument_index(absent_if_none(rank), "rank", &options->rank) ||
        !argument_integer(absent_if_none(size), "size", 1, INT32_MAX, &rank_count) ||
        !argument_text(absent_if_none(address), "address", &options->address) ||
        !argument_timeout(absent_if_none(timeout), &options->timeout_seconds)) {
        return false;
    }
    if ((rank == Py_None) != (size == Py_None)) {
        return error_fail(DDP_ERROR_ARGUMENT,
                          "Pass rank and size together, or neither to ask the launcher.");
    }
    options->size = (int32_t)rank_count;
    if (rank != Py_None) options->set |= DDP_COMM_SET_RANK;
    if (store_object == Py_None) return true;
    options->store = store;
    return store_wrap(store_object, store);
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    ddp_comm_options options = {.struct_size = sizeof options, .interrupted = waiting_poll_signals};
    ddp_store store;
    if (!read_options(arguments, keywords, &options, &store) || !check_not_exiting() ||
        !waiting_check_not_in_signal_handler()) {
        return NULL;
    }
    communicator *self = (communicator *)object_new(type);
    if (!self) return NULL;
    self->generation = fork_generation;
    waiting call;
    waiting_begin(&call);
    ddp_status status = lib.ddp_comm_create(&options, &self->handle);
    if (!waiting_end(&call, status) || !check_not_exiting()) {
        Py_DECREF(self);
        return NULL;
    }
    self->rank = lib.ddp_comm_rank(self->handle);
    self->size = lib.ddp_comm_size(self->handle);
    self->next = all;
    all = self;
    return &self->base;
}

static PyObject *enter(communicator *self, PyObject *unused) {
    (void)unused;
    return communicator_check(self) ? Py_NewRef(&self->base) : NULL;
}

/* Takes a tuple of the communicator and the reason as bytes. */
static void run_abort(void *request) {
    communicator_abort((communicator *)PyTuple_GetItem(request, 0),
                       PyBytes_AsString(PyTuple_GetItem(request, 1)));
    Py_DECREF(request);
}

static PyObject *abort_communicator(communicator *self, PyObject *const *arguments,
                                    Py_ssize_t count, PyObject *keywords) {
    static const signature shape = {"abort", 0, 1, {"reason"}};
    PyObject *argument = NULL;
    const char *reason = "abort() was called";
    if (!arguments_sort(&shape, arguments, count, keywords, &argument) ||
        !argument_text(argument, "reason", &reason) ||
        (is_inherited(self) && !error_fail_forked())) {
        return NULL;
    }
    PyObject *request = Py_BuildValue("Oy", self, reason);
    if (!request) return NULL;
    courier_run_outside_waits(run_abort, request);
    Py_RETURN_NONE;
}

static PyObject *failure(communicator *self, PyObject *unused) {
    (void)unused;
    ddp_failure found = {.struct_size = sizeof found};
    if (!communicator_check(self) || !error_check(lib.ddp_comm_failure(self->handle, &found))) {
        return NULL;
    }
    if (found.status == DDP_OK) Py_RETURN_NONE;
    PyObject *operation = text_from_library(found.operation);
    PyObject *message = operation ? text_from_library(found.message) : NULL;
    return record_new("Failure", "(iiKNN)", found.status, found.rank,
                      (unsigned long long)found.number, operation, message);
}

static PyObject *counters(communicator *self, PyObject *unused) {
    (void)unused;
    ddp_counters totals = {.struct_size = sizeof totals};
    if (!communicator_check(self) || !error_check(lib.ddp_comm_counters(self->handle, &totals))) {
        return NULL;
    }
    return record_new("Counters", "(KKK)", (unsigned long long)totals.operations,
                      (unsigned long long)totals.bytes_read,
                      (unsigned long long)totals.bytes_written);
}

static void free_now(void *data) {
    PyThreadState *thread = PyEval_SaveThread();
    lib.ddp_mem_free(data);
    PyEval_RestoreThread(thread);
}

static void free_memory(void *data) { courier_run_outside_waits(free_now, data); }

static PyObject *alloc(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords) {
    static const signature shape = {"alloc", 1, 1, {"nbytes"}};
    PyObject *argument = NULL;
    size_t bytes = 0;
    if (!arguments_sort(&shape, arguments, count, keywords, &argument) ||
        !argument_size(argument, "nbytes", 0, &bytes) || !communicator_check(self)) {
        return NULL;
    }
    void *data = NULL;
    waiting call;
    self->calls++;
    waiting_begin(&call);
    call.defers_signals = true;
    ddp_status status = lib.ddp_mem_alloc(self->handle, bytes, NULL, &data);
    bool ok = waiting_end(&call, status);
    self->calls--;
    return ok ? memory_new(data, bytes, 0, free_memory, data) : NULL;
}

static PyObject *represent(communicator *self) {
    return PyUnicode_FromFormat("<libddp.Communicator rank %d of %d%s>", self->rank, self->size,
                                self->closed ? ", closed" : "");
}

enum { FAST = METH_FASTCALL | METH_KEYWORDS };

static PyMethodDef methods[] = {
    {"allreduce", AS_METHOD(collective_allreduce), FAST,
     "allreduce($self, /, array, op='sum', *, out=None, dtype=None, async_op=False, timeout=None, "
     "label=None)\n--\n\nCombines all ranks' arrays with 'sum', 'avg', 'prod', 'min' or 'max', in "
     "place unless out is given."},
    {"broadcast", AS_METHOD(collective_broadcast), FAST,
     "broadcast($self, /, array, root=0, *, out=None, dtype=None, async_op=False, timeout=None, "
     "label=None)\n--\n\nGives every rank the root's array, in place unless out is given."},
    {"allgather", AS_METHOD(collective_allgather), FAST,
     "allgather($self, /, array, out, *, dtype=None, async_op=False, timeout=None, label=None)"
     "\n--\n\nFills out with all ranks' arrays, in rank order."},
    {"barrier", AS_METHOD(collective_barrier), FAST,
     "barrier($self, /, *, async_op=False, timeout=None, label=None)\n--\n\nCompletes once every "
     "rank has called it."},
    {"alloc", AS_METHOD(alloc), FAST,
     "alloc($self, /, nbytes)\n--\n\nZeroed memory that is reduced without a copy. Local."},
    {"abort", AS_METHOD(abort_communicator), FAST,
     "abort($self, /, reason=None)\n--\n\nFails pending and later work on every rank."},
    {"failure", AS_METHOD(failure), METH_NOARGS,
     "failure($self, /)\n--\n\nThe error that poisoned the communicator, or None."},
    {"counters", AS_METHOD(counters), METH_NOARGS,
     "counters($self, /)\n--\n\nThis rank's totals of operations and bytes."},
    {"close", AS_METHOD(close_communicator), METH_NOARGS,
     "close($self, /)\n--\n\nLeaves without waiting for other ranks. Pending work is aborted."},
    {"__enter__", AS_METHOD(enter), METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(close_communicator), METH_VARARGS, NULL},
    {0}};

static PyMemberDef members[] = {
    {"rank", T_INT, offsetof(communicator, rank), READONLY, "This process's number, from 0."},
    {"size", T_INT, offsetof(communicator, size), READONLY, "The number of ranks."},
    {"closed", T_BOOL, offsetof(communicator, closed), READONLY, "Whether close() was called."},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(communicator, weak_references), READONLY, NULL},
    {0}};

static PyType_Slot slots[] = {
    {Py_tp_doc, "Communicator(*, rank=None, size=None, address=None, store=None, timeout=None)"
                "\n--\n\nJoins a group of ranks. What is not given comes from the launcher; with "
                "no launcher the group has one rank."},
    {Py_tp_new, (void *)create},
    {Py_tp_dealloc, (void *)dealloc},
    {Py_tp_repr, (void *)represent},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0}};

bool communicator_init(PyObject *module) {
    static PyType_Spec spec = {.name = "libddp.Communicator",
                               .basicsize = sizeof(communicator),
                               .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
                               .slots = slots};
    communicator_type = module_add_type(module, &spec);
    return communicator_type != NULL;
}
