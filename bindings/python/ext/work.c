#include "work.h"

#include <math.h>
#include <time.h>

#include "arguments.h"
#include "courier.h"
#include "errors.h"
#include "fork.h"
#include "gate.h"
#include "library.h"
#include "waiting.h"

/* A Work that is only tested or waited for never involves the library's callback thread. */
typedef struct work {
    PyObject base;
    ddp_work *handle;    /* outlives `pending`, since another thread may still wait on it */
    operation *pending;  /* null once completion has been seen */
    comm_call *calls;    /* of a completed operation, for their messages */
    PyObject *error;     /* of a completed operation; null for success */
    PyObject *callbacks; /* a list while the library has our callback, and a reference to us */
    unsigned generation;
    bool error_is_unseen; /* it came from the program's own code, and nobody has been told */
} work;

static PyTypeObject *work_type;

static void operation_free(operation *op) {
    calls_release(op->calls);
    if (op->is_awaited) ((communicator *)op->owner)->awaited--;
    Py_DECREF(op->owner);
    free(op);
}

PyObject *work_new(PyObject *owner, operation **op) {
    work *self = (work *)object_new(work_type);
    if (!self) return NULL;
    self->generation = fork_generation;
    self->pending = calloc(1, sizeof *self->pending);
    if (!self->pending) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->pending->owner = Py_NewRef(owner);
    *op = self->pending;
    return &self->base;
}

/* Records the outcome. Building an exception may let other threads run, so that comes first. */
static void settle(work *self, ddp_status status) {
    if (!self->pending) return;
    PyObject *error = NULL;
    if (status != DDP_OK) {
        error = error_new(status, lib.ddp_last_error());
        if (!error) error = error_take();
    } else {
        error = calls_shortfall(self->pending->calls);
    }
    operation *op = self->pending;
    if (!op) {
        Py_XDECREF(error);
        return;
    }
    self->pending = NULL;
    self->handle = op->handle;
    self->calls = op->calls;
    PyObject *own_error = op->conclude ? op->conclude(op) : NULL;
    if (error && own_error) PyException_SetCause(error, own_error);
    self->error = error ? error : own_error;
    self->error_is_unseen = own_error != NULL;
    operation_free(op);
}

static void run_callback(work *self, PyObject *callback) {
    self->error_is_unseen = false;
    PyObject *outcome = self->error ? self->error : Py_None;
    PyObject *result = PyObject_CallFunctionObjArgs(callback, outcome, NULL);
    if (!result) PyErr_WriteUnraisable(callback);
    Py_XDECREF(result);
}

static void on_watched_complete(void *user, ddp_status status) {
    PyGILState_STATE state;
    if (!callback_begin(&state)) return;
    work *self = user;
    settle(self, status);
    /* The list may grow meanwhile. */
    for (Py_ssize_t i = 0; i < PyList_Size(self->callbacks); i++) {
        run_callback(self, PyList_GetItem(self->callbacks, i));
    }
    Py_CLEAR(self->callbacks);
    Py_DECREF(self);
    callback_end(state);
}

static bool watch(work *self, PyObject *callback) {
    PyObject *callbacks = PyList_New(0);
    if (!callbacks) return false;
    if (callback && PyList_Append(callbacks, callback) < 0) {
        Py_DECREF(callbacks);
        return false;
    }
    /* Allocating may have run finalizers, and with them other threads. */
    if (self->callbacks) {
        Py_DECREF(callbacks);
        return !callback || PyList_Append(self->callbacks, callback) == 0;
    }
    if (!self->pending) {
        if (callback) run_callback(self, callback);
        Py_DECREF(callbacks);
        return true;
    }
    self->callbacks = callbacks;
    Py_INCREF(&self->base);
    ddp_work *handle = self->pending->handle;
    if (error_check(lib.ddp_work_on_complete(handle, on_watched_complete, self))) return true;
    Py_CLEAR(self->callbacks);
    Py_DECREF(self);
    return false;
}

void work_conclude_promptly(PyObject *object) {
    /* Without the callback it concludes when it is tested, waited for or dropped. */
    if (!watch((work *)object, NULL)) PyErr_Clear();
}

static void discard_completed(operation *op) {
    if (op->handle && op->conclude) error_report_unraisable(op->conclude(op));
    lib.ddp_work_release(op->handle);
    comm_call *calls = op->calls;
    operation_free(op);
    calls_free(calls);
}

static void on_orphan_complete(void *user, ddp_status status) {
    (void)status;
    PyGILState_STATE state;
    if (!callback_begin(&state)) return;
    discard_completed(user);
    callback_end(state);
}

static void orphan(void *argument) {
    operation *op = argument;
    if (op->handle && lib.ddp_work_test(op->handle) == DDP_PENDING) {
        /* Should this fail, the buffers leak, which is safe. */
        lib.ddp_work_on_complete(op->handle, on_orphan_complete, op);
    } else {
        discard_completed(op);
    }
}

static void release_handle(void *handle) { lib.ddp_work_release(handle); }

static int traverse(work *self, visitproc visit, void *arg) {
    /* What a pending operation holds is in use, and so is hidden from the collector. */
    Py_VISIT(Py_TYPE(&self->base));
    Py_VISIT(self->error);
    return 0;
}

static void dealloc(work *self) {
    PyObject_GC_UnTrack(self);
    PyObject *current = error_take();
    if (self->pending) courier_run_outside_waits(orphan, self->pending);
    if (self->handle) courier_run_outside_waits(release_handle, self->handle);
    if (self->error_is_unseen) {
        error_report_unraisable(self->error);
    } else {
        Py_XDECREF(self->error);
    }
    calls_free(self->calls);
    error_restore(current);
    object_free(self);
}

static bool check_usable(const work *self) {
    if (self->generation != fork_generation) return error_fail_forked();
    return waiting_check_not_in_signal_handler();
}

static PyObject *report(work *self) {
    if (self->pending) Py_RETURN_FALSE;
    if (!self->error) Py_RETURN_TRUE;
    self->error_is_unseen = false;
    error_restore(Py_NewRef(self->error));
    return NULL;
}

bool work_record_success(PyObject *object) {
    settle((work *)object, DDP_OK);
    PyObject *completed = report((work *)object);
    Py_XDECREF(completed);
    return completed != NULL;
}

static PyObject *test(work *self, PyObject *unused) {
    (void)unused;
    if (!check_usable(self)) return NULL;
    ddp_status status = self->pending ? lib.ddp_work_test(self->pending->handle) : DDP_PENDING;
    if (status != DDP_PENDING) settle(self, status);
    return report(self);
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Waits in slices, so that signal handlers run outside the library and may call anything. */
static PyObject *wait_for(work *self, PyObject *const *arguments, Py_ssize_t count,
                          PyObject *keywords) {
    static const signature shape = {"wait", 0, 1, {"timeout"}};
    const double slice = 0.05;
    PyObject *timeout = NULL;
    double left = INFINITY;
    if (!arguments_sort(&shape, arguments, count, keywords, &timeout) ||
        !argument_number(timeout, "timeout", &left) || !check_usable(self)) {
        return NULL;
    }
    if (!(left >= 0)) {
        error_fail(DDP_ERROR_ARGUMENT, "timeout is %R. Pass seconds, 0 or more, or None.", timeout);
        return NULL;
    }
    double deadline = timeout ? seconds_now() + left : INFINITY;
    while (self->pending && left >= 0) {
        ddp_work *handle = self->pending->handle;
        waiting wait;
        waiting_begin(&wait);
        wait.defers_signals = true;
        ddp_status status = lib.ddp_work_wait(handle, left < slice ? left : slice);
        waiting_end(&wait, DDP_OK);
        if (status != DDP_PENDING) {
            settle(self, status);
            break;
        }
        if (PyErr_CheckSignals() < 0 || !check_usable(self)) return NULL;
        if (callback_must_stop_waiting() && !communicator_check_not_exiting()) return NULL;
        left = deadline - seconds_now();
    }
    return report(self);
}

static void count_as_awaited(operation *op) {
    if (!op || op->is_awaited || !Py_IS_TYPE(op->owner, communicator_type)) return;
    op->is_awaited = true;
    ((communicator *)op->owner)->awaited++;
}

bool work_order_stream(PyObject *object, void *stream) {
    work *self = (work *)object;
    if (!check_usable(self)) return false;
    while (self->pending) {
        ddp_work *handle = self->pending->handle;
        waiting wait;
        waiting_begin(&wait);
        ddp_status status = lib.ddp_work_wait_on_stream(handle, stream);
        if (!waiting_end(&wait, DDP_OK)) return false;
        if (status == DDP_PENDING) {
            if (!communicator_check_not_exiting()) return false;
            continue;
        }
        /* The stream may have been refused, which is no failure of the operation. */
        PyObject *refusal = status == DDP_OK || error_check(status) ? NULL : error_take();
        ddp_status outcome = lib.ddp_work_test(handle);
        if (outcome == DDP_PENDING) {
            if (status == DDP_OK) count_as_awaited(self->pending);
            error_restore(refusal);
            return status == DDP_OK;
        }
        settle(self, outcome);
        Py_XDECREF(refusal);
    }
    PyObject *completed = report(self);
    Py_XDECREF(completed);
    return completed != NULL;
}

static PyObject *wait_on_stream(work *self, PyObject *stream) {
    placement place = {0};
    bool ok = placement_read(&place, NULL, stream) && work_order_stream(&self->base, place.stream);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *on_complete(work *self, PyObject *callback) {
    if (!argument_callable(callback, "callback") || !check_usable(self) || !watch(self, callback)) {
        return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *get_messages(work *self, void *unused) {
    (void)unused;
    PyObject *completed = test(self, NULL);
    if (!completed) return NULL;
    Py_DECREF(completed);
    if (!self->pending) return calls_messages(self->calls);
    error_fail(DDP_ERROR_STATE, "The operation has not completed. Call wait() first.");
    return NULL;
}

static PyGetSetDef properties[] = {
    {"messages", (getter)get_messages, NULL,
     "A Message for each recv, in the order of the calls, once all have completed.", NULL},
    {0}};

static PyMethodDef methods[] = {
    {"test", AS_METHOD(test), METH_NOARGS,
     "test($self, /)\n--\n\nWhether the operation has completed. Raises its error if it failed."},
    {"wait", AS_METHOD(wait_for), METH_FASTCALL | METH_KEYWORDS,
     "wait($self, /, timeout=None)\n--\n\nLike test(), but first waits up to timeout seconds. "
     "Neither a timeout nor Ctrl-C harms the operation."},
    {"wait_on_stream", AS_METHOD(wait_on_stream), METH_O,
     "wait_on_stream($self, stream, /)\n--\n\nMakes a CUDA stream wait for the operation. The host "
     "waits only for one that is staged, or on the host."},
    {"on_complete", AS_METHOD(on_complete), METH_O,
     "on_complete($self, callback, /)\n--\n\nCalls callback(error or None) once, on the library's "
     "callback thread, or on this one if the operation has already completed."},
    {0}};

static PyType_Slot slots[] = {
    {Py_tp_doc, "An asynchronous operation. It goes on, and keeps its arrays, if this is dropped."},
    {Py_tp_dealloc, (void *)dealloc},
    {Py_tp_traverse, (void *)traverse},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0}};

bool work_init(PyObject *module) {
    static PyType_Spec spec = {.name = "libddp.Work",
                               .basicsize = sizeof(work),
                               .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC |
                                        Py_TPFLAGS_IMMUTABLETYPE |
                                        Py_TPFLAGS_DISALLOW_INSTANTIATION,
                               .slots = slots};
    work_type = module_add_type(module, &spec);
    return work_type != NULL;
}
