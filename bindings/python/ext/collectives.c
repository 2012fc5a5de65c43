#include "collectives.h"

#include "arguments.h"
#include "errors.h"
#include "library.h"
#include "waiting.h"
#include "work.h"

typedef enum collective { ALLREDUCE, BROADCAST, ALLGATHER, BARRIER } collective;

typedef struct request {
    collective kind;
    ddp_op op;
    int32_t root;
    const void *in;
    void *out;
    size_t count;
    ddp_dtype dtype;
    ddp_call_options options;
    operation *held; /* the Work's, or one on the stack for a blocking call */
    PyObject *work;
} request;

/* `values` are async_op, timeout and label, with which every signature ends. */
static bool read_options(communicator *self, request *call, PyObject *const *values) {
    bool async_op = false;
    call->options.struct_size = sizeof call->options;
    if (!argument_flag(values[0], &async_op) ||
        !argument_timeout(values[1], &call->options.timeout_seconds) ||
        !argument_text(values[2], "label", &call->options.label)) {
        return false;
    }
    if (async_op) call->work = work_new(&self->base, &call->held);
    return !async_op || call->work;
}

static bool hold_pair(operation *held, PyObject *in, PyObject *out, ddp_dtype as, size_t copies) {
    if (!array_hold(&held->in, in, "array", ARRAY_READ, as) ||
        !array_hold(&held->out, out, "out", ARRAY_WRITE, as) ||
        !array_check_same_type(&held->in, &held->out)) {
        return false;
    }
    size_t in_count = array_count(&held->in);
    size_t out_count = array_count(&held->out);
    if (out_count % copies == 0 && out_count / copies == in_count) return true;
    return error_fail(DDP_ERROR_ARGUMENT,
                      "array has %zu elements, so out must have %zu, but it has %zu.", in_count,
                      in_count * copies, out_count);
}

/* `out` is null in place, and otherwise holds `copies` times as much as `in`. */
static bool hold_arrays(request *call, PyObject *in, PyObject *out, PyObject *dtype,
                        size_t copies) {
    operation *held = call->held;
    ddp_dtype as = 0;
    if (!argument_dtype(dtype, &as)) return false;
    bool ok = out ? hold_pair(held, in, out, as, copies)
                  : array_hold(&held->in, in, "array", ARRAY_WRITE, as);
    if (!ok) return false;
    const array *source = &held->in;
    call->in = source->data;
    call->out = out ? held->out.data : source->data;
    call->dtype = source->dtype ? source->dtype : DDP_UINT8;
    call->count = source->dtype ? array_count(source) : source->bytes;
    return true;
}

static ddp_status call_library(ddp_comm *comm, const request *call, ddp_work **work) {
    switch (call->kind) {
    case ALLREDUCE:
        return lib.ddp_allreduce(comm, call->in, call->out, call->count, call->dtype, call->op,
                                 &call->options, work);
    case BROADCAST:
        return lib.ddp_broadcast(comm, call->in, call->out, call->count, call->dtype, call->root,
                                 &call->options, work);
    case ALLGATHER:
        return lib.ddp_allgather(comm, call->in, call->out, call->count, call->dtype,
                                 &call->options, work);
    case BARRIER:
        break;
    }
    return lib.ddp_barrier(comm, &call->options, work);
}

static bool submit(communicator *self, request *call) {
    if (!communicator_check(self)) return false;
    waiting wait;
    self->calls++;
    waiting_begin(&wait);
    ddp_status status = call_library(self->handle, call, call->work ? &call->held->handle : NULL);
    bool ok = waiting_end(&wait, status);
    self->calls--;
    return ok;
}

static PyObject *run(communicator *self, request *call, bool arguments_are_good) {
    if (!arguments_are_good) communicator_refuse(self);
    bool ok = arguments_are_good && submit(self, call);
    if (call->work) {
        if (!ok) Py_CLEAR(call->work);
        return call->work;
    }
    array_release(&call->held->in);
    array_release(&call->held->out);
    return ok ? Py_NewRef(Py_None) : NULL;
}

PyObject *collective_allreduce(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                               PyObject *keywords) {
    enum { ARRAY, OP, OUT, DTYPE, OPTIONS };
    static const signature shape = {
        "allreduce", 1, 2, {"array", "op", "out", "dtype", "async_op", "timeout", "label"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    request call = {.kind = ALLREDUCE, .op = DDP_SUM, .held = &(operation){0}};
    return run(self, &call,
               arguments_sort(&shape, arguments, count, keywords, values) &&
                   read_options(self, &call, values + OPTIONS) &&
                   argument_op(values[OP], &call.op) &&
                   hold_arrays(&call, values[ARRAY], values[OUT], values[DTYPE], 1) &&
                   array_check_reducible(&call.held->in, "array"));
}

PyObject *collective_broadcast(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                               PyObject *keywords) {
    enum { ARRAY, ROOT, OUT, DTYPE, OPTIONS };
    static const signature shape = {
        "broadcast", 1, 2, {"array", "root", "out", "dtype", "async_op", "timeout", "label"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    request call = {.kind = BROADCAST, .held = &(operation){0}};
    return run(self, &call,
               arguments_sort(&shape, arguments, count, keywords, values) &&
                   read_options(self, &call, values + OPTIONS) &&
                   argument_index(values[ROOT], "root", &call.root) &&
                   hold_arrays(&call, values[ARRAY], values[OUT], values[DTYPE], 1));
}

PyObject *collective_allgather(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                               PyObject *keywords) {
    enum { ARRAY, OUT, DTYPE, OPTIONS };
    static const signature shape = {
        "allgather", 2, 2, {"array", "out", "dtype", "async_op", "timeout", "label"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    request call = {.kind = ALLGATHER, .held = &(operation){0}};
    size_t ranks = (size_t)self->size;
    return run(self, &call,
               arguments_sort(&shape, arguments, count, keywords, values) &&
                   read_options(self, &call, values + OPTIONS) &&
                   hold_arrays(&call, values[ARRAY], values[OUT], values[DTYPE], ranks));
}

PyObject *collective_barrier(communicator *self, PyObject *const *arguments, Py_ssize_t count,
                             PyObject *keywords) {
    static const signature shape = {"barrier", 0, 0, {"async_op", "timeout", "label"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    request call = {.kind = BARRIER, .held = &(operation){0}};
    return run(self, &call,
               arguments_sort(&shape, arguments, count, keywords, values) &&
                   read_options(self, &call, values));
}
