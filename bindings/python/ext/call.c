#include "call.h"

#include "errors.h"
#include "library.h"
#include "records.h"

enum { SHORTFALL_CAPACITY = 200 };

comm_call *call_new(call_kind kind, communicator *comm) {
    comm_call *self = malloc(sizeof *self);
    if (!self) return (comm_call *)PyErr_NoMemory();
    *self = (comm_call){.kind = kind, .comm = comm};
    return self;
}

ddp_status call_start(comm_call *self, ddp_comm *comm, ddp_work **work) {
    const call_buffer *from = &self->in;
    const call_buffer *to = &self->out;
    void *in = from->held.data;
    void *out = self->in_place ? in : to->held.data;
    size_t count = from->count;
    ddp_dtype dtype = self->dtype;
    int32_t peer = self->peer;
    const ddp_call_options *options = &self->options;
    switch (self->kind) {
    case CALL_allreduce:
        return lib.ddp_allreduce(comm, in, out, count, dtype, self->op, options, work);
    case CALL_reduce:
        return lib.ddp_reduce(comm, in, out, count, dtype, self->op, peer, options, work);
    case CALL_broadcast:
        return lib.ddp_broadcast(comm, in, out, count, dtype, peer, options, work);
    case CALL_allgather:
        return lib.ddp_allgather(comm, in, out, count, dtype, options, work);
    case CALL_reduce_scatter:
        return lib.ddp_reduce_scatter(comm, in, out, count, dtype, self->op, options, work);
    case CALL_gather:
        return lib.ddp_gather(comm, in, out, count, dtype, peer, options, work);
    case CALL_scatter:
        return lib.ddp_scatter(comm, in, out, count, dtype, peer, options, work);
    case CALL_alltoall:
        return lib.ddp_alltoall(comm, in, out, count, dtype, options, work);
    case CALL_allgatherv:
        return lib.ddp_allgatherv(comm, in, out, to->counts, to->offsets, dtype, options, work);
    case CALL_reduce_scatterv:
        return lib.ddp_reduce_scatterv(comm, in, from->counts, from->offsets, out, dtype, self->op,
                                       options, work);
    case CALL_gatherv:
        return lib.ddp_gatherv(comm, in, count, out, to->counts, to->offsets, dtype, peer, options,
                               work);
    case CALL_scatterv:
        return lib.ddp_scatterv(comm, in, from->counts, from->offsets, out, to->count, dtype, peer,
                                options, work);
    case CALL_alltoallv:
        return lib.ddp_alltoallv(comm, in, from->counts, from->offsets, out, to->counts,
                                 to->offsets, dtype, options, work);
    case CALL_send:
        return lib.ddp_send(comm, in, count, dtype, peer, self->tag, options, work);
    case CALL_recv: {
        /* Without a message to fill in, the library itself insists on the count. */
        bool is_known = peer != DDP_ANY_RANK && self->tag != DDP_ANY_TAG && !self->allow_fewer;
        return lib.ddp_recv(comm, out, count, dtype, peer, self->tag,
                            is_known ? NULL : &self->message, options, work);
    }
    default:
        return lib.ddp_barrier(comm, options, work);
    }
}

static bool describe_shortfall(const comm_call *self, char text[SHORTFALL_CAPACITY]) {
    const ddp_message *message = &self->message;
    /* A call that was refused has no message yet. */
    if (self->kind != CALL_recv || !message->struct_size || message->count == self->out.count)
        return false;
    if (self->allow_fewer && message->count % self->scale == 0) return false;
    (void)snprintf(text, SHORTFALL_CAPACITY,
                   "Rank %d sent %.15g elements with tag %d, but rank %d's recv expects %zu. %s",
                   message->rank, (double)message->count / (double)self->scale, message->tag,
                   self->comm->rank, self->out.count / self->scale,
                   self->allow_fewer ? "Give both one dtype."
                                     : "Pass allow_fewer=True to accept that.");
    return true;
}

PyObject *calls_shortfall(const comm_call *first) {
    char text[SHORTFALL_CAPACITY];
    for (const comm_call *each = first; each; each = each->next) {
        if (!describe_shortfall(each, text)) continue;
        PyObject *error = error_new(DDP_ERROR_MISMATCH, text);
        return error ? error : error_take();
    }
    return NULL;
}

static void release_buffer(call_buffer *buffer) {
    array_release(&buffer->held);
    for (int32_t i = 0; i < buffer->block_count; i++) array_release(&buffer->blocks[i]);
    free(buffer->blocks);
    free(buffer->counts);
    free(buffer->offsets);
}

void calls_release(comm_call *first) {
    for (comm_call *each = first; each; each = each->next) {
        /* Like any other mismatch, this must reach all ranks, even if nobody looks at the Work. */
        char text[SHORTFALL_CAPACITY];
        if (describe_shortfall(each, text)) communicator_abort(each->comm, text);
        release_buffer(&each->in);
        release_buffer(&each->out);
        Py_CLEAR(each->label);
    }
}

void calls_free(comm_call *first) {
    while (first) {
        comm_call *next = first->next;
        free(first);
        first = next;
    }
}

PyObject *call_message(const comm_call *self) {
    return record_new("Message", "(iin)", self->message.rank, self->message.tag,
                      (Py_ssize_t)(self->message.count / self->scale));
}

PyObject *calls_messages(const comm_call *first) {
    PyObject *list = PyList_New(0);
    for (const comm_call *each = first; list && each; each = each->next) {
        if (each->kind != CALL_recv) continue;
        PyObject *message = call_message(each);
        if (!message || PyList_Append(list, message) < 0) Py_CLEAR(list);
        Py_XDECREF(message);
    }
    PyObject *messages = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(list);
    return messages;
}
