/* Turns Python arguments into a call. The library sees only pointers, so every length is checked
 * here. */
#include "arguments.h"
#include "block_list.h"
#include "call.h"
#include "errors.h"

static const struct form {
    int in, out, traits;
} forms[] = {
#define FORM(name, parameters, in, out, traits, description) {in, out, traits},
    CALL_KINDS(FORM)
#undef FORM
};

bool call_is_collective(call_kind kind) { return !(forms[kind].traits & POINT_TO_POINT); }

/* One buffer's arguments, with their names. */
typedef struct side {
    call_buffer *buffer;
    int holds; /* 0 if this rank has no such buffer */
    const char *name, *counts_name, *offsets_name;
    PyObject *object, *counts, *offsets;
} side;

/* A negative number is refused, or `rank - 1` on rank 0 would mean any rank. */
static bool read_natural(PyObject *argument, const char *name, int32_t most, int32_t *value) {
    int64_t number = *value;
    if (!argument_integer(argument, name, 0, most, &number)) return false;
    *value = (int32_t)number;
    return true;
}

static bool read_scalars(comm_call *self, const call_arguments *given) {
    int32_t last_rank = self->comm->size - 1;
    self->op = DDP_SUM;
    self->label = Py_XNewRef(given->label);
    if (self->kind == CALL_recv) {
        self->peer = DDP_ANY_RANK;
        self->tag = DDP_ANY_TAG;
    }
    return argument_timeout(given->timeout, &self->options.timeout_seconds) &&
           argument_text(given->label, "label", &self->options.label) &&
           argument_op(given->op, &self->op) && argument_index(given->root, "root", &self->peer) &&
           read_natural(given->dest, "dest", last_rank, &self->peer) &&
           read_natural(given->source, "source", last_rank, &self->peer) &&
           read_natural(given->tag, "tag", INT32_MAX, &self->tag) &&
           argument_flag(given->allow_fewer, &self->allow_fewer) &&
           (!(given->device || given->stream) ||
            placement_read(&self->place, given->device, given->stream));
}

static bool hold_list(comm_call *self, const side *s, array_access access, ddp_dtype as) {
    if (s->counts || s->offsets) {
        return error_fail(DDP_ERROR_ARGUMENT,
                          "%s is a list, whose arrays give the counts. Leave out %s and %s.",
                          s->name, s->counts_name, s->offsets_name);
    }
    return block_list_hold(s->buffer, s->object, self->comm->size, s->name, access, as,
                           &self->place);
}

static bool hold(comm_call *self, const side *s, array_access access, ddp_dtype as) {
    if (!s->holds) return true;
    if ((forms[self->kind].traits & COUNTED) && (s->holds & BLOCK_PER_RANK) && s->object &&
        PyList_Check(s->object)) {
        return hold_list(self, s, access, as);
    }
    if ((s->holds & ROOT_ONLY) && !absent_if_none(s->object)) {
        return error_fail(DDP_ERROR_ARGUMENT, "%s is None, but the root needs it. Pass an array.",
                          s->name);
    }
    return array_hold(&s->buffer->held, s->object, s->name, access, as, &self->place);
}

static bool read_per_rank(const comm_call *self, PyObject *sequence, const char *name,
                          size_t **values) {
    Py_ssize_t ranks = self->comm->size;
    if (!sequence || !PySequence_Check(sequence) || PySequence_Size(sequence) != ranks) {
        return argument_refuse(sequence ? sequence : Py_None, name,
                               "a sequence with a number of elements for each rank");
    }
    *values = calloc((size_t)ranks, sizeof **values);
    if (!*values) return PyErr_NoMemory() != NULL;
    for (Py_ssize_t rank = 0; rank < ranks; rank++) {
        char entry[40];
        (void)snprintf(entry, sizeof entry, "%s[%zd]", name, rank);
        PyObject *item = PySequence_GetItem(sequence, rank);
        bool ok = item && argument_size(item, entry, 0, &(*values)[rank]);
        Py_XDECREF(item);
        if (!ok) return false;
    }
    return true;
}

static bool read_blocks(const comm_call *self, const side *s) {
    call_buffer *buffer = s->buffer;
    if (!read_per_rank(self, s->counts, s->counts_name, &buffer->counts) ||
        (s->offsets && !read_per_rank(self, s->offsets, s->offsets_name, &buffer->offsets))) {
        return false;
    }
    size_t length = array_count(&buffer->held);
    size_t end = 0;
    for (int32_t rank = 0; rank < self->comm->size; rank++) {
        end = (s->offsets ? buffer->offsets[rank] : end) + buffer->counts[rank];
        if (end > length) {
            return error_fail(DDP_ERROR_ARGUMENT,
                              "%s has %zu elements, but rank %d's block ends at %zu. Check %s%s.",
                              s->name, length, rank, end, s->counts_name,
                              s->offsets ? " and the offsets" : "");
        }
        buffer->counts[rank] *= self->scale;
        if (s->offsets) buffer->offsets[rank] *= self->scale;
    }
    return s->offsets || end == length ||
           error_fail(DDP_ERROR_ARGUMENT,
                      "%s has %zu elements, but %s add up to %zu. Slice it, or pass %s.", s->name,
                      length, s->counts_name, end, s->offsets_name);
}

static bool read_counts(const comm_call *self, const side *s) {
    if (s->buffer->blocks) return block_list_describe(s->buffer, s->name, self->dtype);
    if (s->holds & BLOCK_PER_RANK) return read_blocks(self, s);
    s->buffer->count = array_count(&s->buffer->held) * self->scale;
    return true;
}

static bool check_own_count(const comm_call *self, const side *own, const side *all) {
    size_t expected = all->buffer->counts[self->comm->rank];
    return own->buffer->count == expected ||
           error_fail(DDP_ERROR_ARGUMENT, "counts[%d] is %zu, but this rank's %s has %zu elements.",
                      self->comm->rank, expected / self->scale, own->name,
                      own->buffer->count / self->scale);
}

/* `first` gives the size of a block, and `second`, if it is there, must agree. */
static bool read_equal_blocks(comm_call *self, const side *first, const side *second) {
    size_t ranks = (size_t)self->comm->size;
    size_t length = array_count(&first->buffer->held);
    size_t blocks = first->holds & BLOCK_PER_RANK ? ranks : 1;
    if (length % blocks != 0) {
        return error_fail(
            DDP_ERROR_ARGUMENT,
            "%s has %zu elements, which %zu ranks cannot share equally. Use alltoallv.",
            first->name, length, ranks);
    }
    self->in.count = self->out.count = length / blocks * self->scale;
    if (!second->holds) return true;
    size_t expected = length / blocks * (second->holds & BLOCK_PER_RANK ? ranks : 1);
    size_t found = array_count(&second->buffer->held);
    return found == expected ||
           error_fail(DDP_ERROR_ARGUMENT,
                      "%s has %zu elements, so %s must have %zu, but it has %zu.", first->name,
                      length, second->name, expected, found);
}

static bool read_buffers(comm_call *self, const call_arguments *given) {
    const struct form *form = &forms[self->kind];
    side in = {&self->in, form->in,     "array",       "counts",
               "offsets", given->array, given->counts, given->offsets};
    side out = {&self->out, form->out,  "out",         "counts",
                "offsets",  given->out, given->counts, given->offsets};
    if (self->kind == CALL_alltoallv) {
        out = (side){&self->out,        form->out,         "out",
                     "out_counts",      "out_offsets",     given->out,
                     given->out_counts, given->out_offsets};
    }
    if (self->peer != self->comm->rank) {
        if (in.holds & ROOT_ONLY) in.holds = 0;
        if (out.holds & ROOT_ONLY) out.holds = 0;
    }
    self->in_place = (out.holds & OR_IN_PLACE) && !given->out;
    if (self->in_place) out.holds = 0;

    ddp_dtype as = 0;
    if (!argument_dtype(given->dtype, &as) ||
        !hold(self, &in, self->in_place ? ARRAY_WRITE : ARRAY_READ, as) ||
        !hold(self, &out, ARRAY_WRITE, as) ||
        (in.holds && out.holds &&
         !array_check_same_type(&self->in.held, in.name, &self->out.held, out.name))) {
        return false;
    }
    bool out_leads = !in.holds || ((out.holds & BLOCK) && !(in.holds & BLOCK));
    const side *first = out_leads ? &out : &in;
    const side *second = out_leads ? &in : &out;
    const array *typed = &first->buffer->held;
    self->dtype = typed->dtype ? typed->dtype : DDP_UINT8;
    self->scale = typed->dtype || !typed->element_bytes ? 1 : typed->element_bytes;
    if ((form->traits & REDUCES) && !array_check_reducible(typed, "array", self->op)) return false;
    if (!(form->traits & COUNTED)) return read_equal_blocks(self, first, second);
    return read_counts(self, &in) && read_counts(self, &out) &&
           (!(form->traits & SAME_COUNTS) || check_own_count(self, first, second));
}

bool call_read(comm_call *self, const call_arguments *arguments) {
    if (!read_scalars(self, arguments)) return false;
    bool has_buffers = self->kind != CALL_barrier;
    if (has_buffers && !read_buffers(self, arguments)) return false;
    placement_apply(&self->place, &self->options);
    self->message = (ddp_message){sizeof self->message, self->peer, self->tag, self->out.count};
    return true;
}
