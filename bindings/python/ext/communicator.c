#include "communicator.h"

#include <structmember.h>

#include "arguments.h"
#include "courier.h"
#include "derive.h"
#include "device.h"
#include "errors.h"
#include "fork.h"
#include "gate.h"
#include "group.h"
#include "insight.h"
#include "library.h"
#include "loan.h"
#include "memory.h"
#include "methods.h"
#include "recovery.h"
#include "statistics.h"
#include "store.h"
#include "waiting.h"

PyTypeObject *communicator_type;
static communicator *all;
static bool exiting;

static void destroy_handle(void *handle) {
    loan_recall(handle);
    waiting wait;
    waiting_begin(&wait);
    wait.defers_signals = true;
    lib.ddp_comm_destroy(handle);
    waiting_end(&wait, DDP_OK);
}

static bool is_inherited(const communicator *self) { return self->generation != fork_generation; }

bool communicator_check_not_exiting(void) {
    return !exiting || error_fail(DDP_ERROR_STATE,
                                  "The interpreter is exiting and libddp has shut down. Import "
                                  "libddp before registering an exit handler that uses it.");
}

bool communicator_check(const communicator *self) {
    if (is_inherited(self)) return error_fail_forked();
    if (!loan_settle(self)) return false;
    if (!self->closed) return waiting_check_not_in_signal_handler();
    return communicator_check_not_exiting() &&
           error_fail(DDP_ERROR_STATE, "The communicator is closed. Create a new one.");
}

void communicator_abort(communicator *self, const char *reason) {
    ddp_comm *handle = self->handle;
    if (!handle || is_inherited(self)) return;
    waiting wait;
    self->calls++;
    waiting_begin(&wait);
    wait.defers_signals = true;
    lib.ddp_comm_abort(handle, reason);
    waiting_end(&wait, DDP_OK);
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

/* To the program these are done, so it would be wrong to abort them. */
static void finish_awaited(ddp_comm *handle) {
    waiting wait;
    waiting_begin(&wait);
    wait.defers_signals = true;
    lib.ddp_comm_synchronize(handle);
    waiting_end(&wait, DDP_OK);
}

/* Takes a reference. */
static void finish_closing(void *argument) {
    communicator *self = argument;
    if (self->calls > 0) communicator_abort(self, "it was closed while a call was in progress");
    while (self->calls > 0) pause_without_gil();
    ddp_comm *handle = self->handle;
    self->handle = NULL;
    if (handle && self->awaited) finish_awaited(handle);
    if (handle) destroy_handle(handle);
    Py_DECREF(self);
}

static PyObject *close_communicator(communicator *self, PyObject *unused) {
    (void)unused;
    if (!loan_settle(self)) return NULL;
    self->closed = true;
    if (!is_inherited(self)) courier_run_outside_callbacks(finish_closing, Py_NewRef(&self->base));
    Py_RETURN_NONE;
}

void communicator_close_all(void) {
    exiting = true;
    /* Relatives share a callback thread, so a callback that waits on one would hold up the end of
     * another. */
    gate_end_callback_waits();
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
    Py_XDECREF((PyObject *)self->successor);
    object_free(self);
}

static bool read_options(PyObject *arguments, PyObject *keywords, ddp_comm_options *options,
                         ddp_store *store) {
    static char *names[] = {"rank", "size", "address", "store", "timeout", "token", NULL};
    PyObject *rank = Py_None;
    PyObject *size = Py_None;
    PyObject *address = Py_None;
    PyObject *store_object = Py_None;
    PyObject *timeout = Py_None;
    PyObject *token = Py_None;
    int64_t rank_count = 0;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|$OOOOOO:Communicator", names, &rank,
                                     &size, &address, &store_object, &timeout, &token) ||
        !argument_index(absent_if_none(rank), "rank", &options->rank) ||
        !argument_integer(absent_if_none(size), "size", 1, INT32_MAX, &rank_count) ||
        !argument_text(absent_if_none(address), "address", &options->address) ||
        !argument_text(absent_if_none(token), "token", &options->token) ||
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

communicator *communicator_new(void) {
    communicator *self = (communicator *)object_new(communicator_type);
    if (self) self->generation = fork_generation;
    return self;
}

PyObject *communicator_publish(communicator *self, bool succeeded) {
    if (!succeeded || !communicator_check_not_exiting()) {
        Py_DECREF(self);
        return NULL;
    }
    self->rank = lib.ddp_comm_rank(self->handle);
    self->size = lib.ddp_comm_size(self->handle);
    self->next = all;
    all = self;
    return &self->base;
}

static bool close_at_end_of_child(void) {
    PyObject *arrange = import_from("libddp._children", "close_at_end");
    PyObject *result = arrange ? PyObject_CallNoArgs(arrange) : NULL;
    Py_XDECREF(arrange);
    Py_XDECREF(result);
    return result != NULL;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)type;
    ddp_comm_options options = {.struct_size = sizeof options, .interrupted = waiting_poll_signals};
    ddp_store store;
    if (!read_options(arguments, keywords, &options, &store) || !communicator_check_not_exiting() ||
        !waiting_check_not_in_signal_handler() || !close_at_end_of_child()) {
        return NULL;
    }
    communicator *self = communicator_new();
    if (!self) return NULL;
    waiting wait;
    waiting_begin(&wait);
    ddp_status status = lib.ddp_comm_create(&options, &self->handle);
    return communicator_publish(self, waiting_end(&wait, status));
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

/* A reason often quotes an exception. Refusing its text would leave the other ranks waiting. */
static PyObject *encode_reason(PyObject *argument) {
    if (!argument) return PyBytes_FromString("abort() was called");
    if (!PyUnicode_Check(argument)) {
        argument_refuse(argument, "reason", "a str");
        return NULL;
    }
    PyObject *encoded = PyUnicode_AsEncodedString(argument, "utf-8", "backslashreplace");
    if (!encoded) return NULL;
    PyObject *reason = PyObject_CallMethod(encoded, "replace", "y#y", "", (Py_ssize_t)1, " ");
    Py_DECREF(encoded);
    return reason;
}

static PyObject *abort_communicator(communicator *self, PyObject *const *arguments,
                                    Py_ssize_t count, PyObject *keywords) {
    static const signature shape = {"abort", 0, 1, {"reason"}};
    PyObject *argument = NULL;
    if (!arguments_sort(&shape, arguments, count, keywords, &argument) ||
        (is_inherited(self) && !error_fail_forked())) {
        return NULL;
    }
    PyObject *reason = encode_reason(argument);
    PyObject *request = reason ? Py_BuildValue("ON", self, reason) : NULL;
    if (!request) return NULL;
    courier_run_outside_waits(run_abort, request);
    Py_RETURN_NONE;
}

static PyObject *refuse(communicator *self, PyObject *argument) {
    const char *reason = NULL;
    if (!argument_text(argument, "reason", &reason) || !communicator_check(self) ||
        !error_check(lib.ddp_comm_refuse(self->handle, reason))) {
        return NULL;
    }
    Py_RETURN_NONE;
}

static void free_now(void *data) {
    PyThreadState *thread = PyEval_SaveThread();
    lib.ddp_mem_free(data);
    PyEval_RestoreThread(thread);
}

static void free_memory(void *data) { courier_run_outside_waits(free_now, data); }

static PyObject *alloc(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords) {
    static const signature shape = {"alloc", 1, 1, {"nbytes", "device"}};
    PyObject *values[2] = {0};
    size_t bytes = 0;
    placement place = {0};
    if (!arguments_sort(&shape, arguments, count, keywords, values) ||
        !argument_size(values[0], "nbytes", 0, &bytes) ||
        !placement_read(&place, values[1], NULL) || !communicator_check(self)) {
        return NULL;
    }
    ddp_mem_options options = {sizeof options, place.device_type, place.device_index};
    void *data = NULL;
    waiting wait;
    self->calls++;
    waiting_begin(&wait);
    wait.defers_signals = true;
    ddp_status status = lib.ddp_mem_alloc(self->handle, bytes, &options, &data);
    bool ok = waiting_end(&wait, status);
    self->calls--;
    memory_extent extent = {data, bytes, 0, place.device_type, place.device_index, NULL};
    return ok ? memory_new(extent, free_memory, data) : NULL;
}

static PyObject *represent(communicator *self) {
    return PyUnicode_FromFormat("<libddp.Communicator rank %d of %d%s>", self->rank, self->size,
                                self->closed ? ", closed" : "");
}

enum { FAST = METH_FASTCALL | METH_KEYWORDS };

static PyMethodDef methods[] = {
    /* methods_define fills the entries before this one. */
    [CALL_KIND_COUNT] = {"group", AS_METHOD(group_new), FAST,
                         "group($self, /, *, async_op=False)\n--\n\nA context manager whose calls "
                         "start together when its block ends."},
    {"split", AS_METHOD(derive_split), FAST,
     "split($self, /, colour, key=0)\n--\n\nA communicator of the ranks that give this colour, "
     "ordered by key; None for a colour of None. Collective."},
    {"subset", AS_METHOD(derive_subset), FAST,
     "subset($self, /, ranks)\n--\n\nA communicator of these ranks, in this order. Only they call "
     "it."},
    {"host", AS_METHOD(derive_host), FAST,
     "host($self, /, rank=None)\n--\n\nThe number of a rank's host, by default this one's."},
    {"job_rank", AS_METHOD(derive_job_rank), FAST,
     "job_rank($self, /, rank=None)\n--\n\nWhat a rank, by default this one, was numbered when the "
     "job began."},
    {"alloc", AS_METHOD(alloc), FAST,
     "alloc($self, /, nbytes, *, device=None)\n--\n\nZeroed memory that is reduced without a copy, "
     "on the host or on that CUDA device. Local."},
    {"attach_device", AS_METHOD(device_attach), METH_O,
     "attach_device($self, device, /)\n--\n\nConnects the ranks' CUDA devices, as the first "
     "collective on one would. Collective."},
    {"synchronize", AS_METHOD(device_synchronize), METH_NOARGS,
     "synchronize($self, /)\n--\n\nWaits until the device has finished this rank's calls, and "
     "raises the communicator's failure."},
    {"abort", AS_METHOD(abort_communicator), FAST,
     "abort($self, /, reason=None)\n--\n\nFails pending and later work on every rank."},
    {"refuse", AS_METHOD(refuse), METH_O,
     "refuse($self, reason, /)\n--\n\nStands in for a collective whose arguments an adapter "
     "rejected, so that the other ranks get the reason."},
    {"failure", AS_METHOD(insight_failure), METH_NOARGS,
     "failure($self, /)\n--\n\nThe error that poisoned the communicator, or None."},
    {"counters", AS_METHOD(insight_counters), METH_NOARGS,
     "counters($self, /)\n--\n\nThis rank's totals of operations, bytes and time."},
    {"history", AS_METHOD(insight_history), METH_NOARGS,
     "history($self, /)\n--\n\nThis rank's last operations, oldest first. Another thread may call "
     "it while one is stuck."},
    {"write_timeline", AS_METHOD(insight_write_timeline), METH_O,
     "write_timeline($self, path, /)\n--\n\nWrites the history to a JSON file that Perfetto "
     "opens."},
    {"shrink", AS_METHOD(recovery_shrink), FAST,
     "shrink($self, /, progress=0, *, timeout=None)\n--\n\nA communicator of the ranks that call "
     "this after a failure, and its first rank with the most progress."},
    {"request_stop", AS_METHOD(recovery_request_stop), METH_NOARGS,
     "request_stop($self, /)\n--\n\nAsks all ranks to stop. A signal handler may call it."},
    {"should_stop", AS_METHOD(recovery_should_stop), METH_NOARGS,
     "should_stop($self, /)\n--\n\nWhether any rank has a new request to stop. Collective."},
    {"stop_on_signal", AS_METHOD(recovery_stop_on_signal), METH_VARARGS,
     "stop_on_signal($self, /, *signals)\n--\n\nMakes these signals call request_stop(); by "
     "default SIGTERM and SIGUSR1."},
    {"rank_zero_first", AS_METHOD(recovery_rank_zero_first), METH_NOARGS,
     "rank_zero_first($self, /)\n--\n\nA context manager whose block the other ranks enter once "
     "rank 0 has left it, however long that takes. Collective."},
    {"check_replicas", AS_METHOD(recovery_check_replicas), METH_O,
     "check_replicas($self, arrays, /)\n--\n\nRaises MismatchError on all ranks if any array of "
     "this dict differs between them. Collective."},
    {"combine_statistics", AS_METHOD(statistics_combine), METH_O,
     "combine_statistics($self, statistics, /)\n--\n\nThe Statistics of all ranks' arrays "
     "together, as for shards. Collective."},
    {"close", AS_METHOD(close_communicator), METH_NOARGS,
     "close($self, /)\n--\n\nLeaves without waiting for other ranks. Pending work is aborted."},
    {"__enter__", AS_METHOD(enter), METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(close_communicator), METH_VARARGS, NULL},
    {0}};

static PyGetSetDef properties[] = {{"device_transport", (getter)device_get_transport, NULL,
                                    "'nccl' or 'staged', or None before the devices are attached.",
                                    NULL},
                                   {0}};

static PyMemberDef members[] = {
    {"rank", T_INT, offsetof(communicator, rank), READONLY, "This process's number, from 0."},
    {"size", T_INT, offsetof(communicator, size), READONLY, "The number of ranks."},
    {"closed", T_BOOL, offsetof(communicator, closed), READONLY, "Whether close() was called."},
    {"successor", T_OBJECT, offsetof(communicator, successor), READONLY,
     "What shrink() made of it, or None."},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(communicator, weak_references), READONLY, NULL},
    {0}};

static PyType_Slot slots[] = {
    {Py_tp_doc,
     "Communicator(*, rank=None, size=None, address=None, store=None, timeout=None, token=None)"
     "\n--\n\nJoins a group of ranks. What is not given comes from the launcher; with "
     "no launcher the group has one rank."},
    {Py_tp_new, (void *)create},
    {Py_tp_dealloc, (void *)dealloc},
    {Py_tp_repr, (void *)represent},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {Py_tp_members, members},
    {0}};

bool communicator_init(PyObject *module) {
    static PyType_Spec spec = {.name = "libddp.Communicator",
                               .basicsize = sizeof(communicator),
                               .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
                               .slots = slots};
    methods_define(methods, OF_COMMUNICATOR);
    communicator_type = module_add_type(module, &spec);
    return communicator_type != NULL && loan_init(module);
}
