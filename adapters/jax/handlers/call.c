#include "call.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "cuda.h"

#define END_OF(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

typedef struct {
    int64_t number, size;
} team_name;

static const void *find_attribute(const call *self, const char *name, int type) {
    const xla_attributes *all = &self->frame->attributes;
    size_t length = strlen(name);
    for (int64_t i = 0; i < all->count; i++) {
        const xla_text *each = all->names[i];
        if (all->types[i] == type && each->length == length && !memcmp(each->start, name, length))
            return all->values[i];
    }
    return NULL;
}

const void *call_struct(const call *self, const char *name, int xla_dtype, size_t bytes) {
    const xla_array *found = find_attribute(self, name, XLA_ATTRIBUTE_ARRAY);
    bool fits = found && found->dtype == xla_dtype && found->count * sizeof(int64_t) == bytes;
    return fits ? found->data : NULL;
}

const void *call_table(const call *self, const char *name, int xla_dtype, size_t row_bytes,
                       size_t *rows) {
    const xla_array *found = find_attribute(self, name, XLA_ATTRIBUTE_ARRAY);
    bool fits = found && found->dtype == xla_dtype;
    *rows = fits ? found->count * sizeof(int64_t) / row_bytes : 0;
    return fits ? found->data : NULL;
}

const xla_text *call_text(const call *self, const char *name) {
    return find_attribute(self, name, XLA_ATTRIBUTE_STRING);
}

ddp_status call_fail(call *self, ddp_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(self->problem, sizeof self->problem, format, arguments);
    va_end(arguments);
    return status;
}

ddp_status call_fail_malformed(call *self) {
    return call_fail(self, DDP_ERROR_ARGUMENT,
                     "This program was compiled for another libddp, or another number of ranks. "
                     "Compile it again.");
}

ddp_status call_fail_no_memory(call *self) {
    return call_fail(self, DDP_ERROR_RESOURCE, "The host's memory ran out.");
}

static ddp_status check_driver(call *self, const char *error) {
    return error ? call_fail(self, DDP_ERROR_DEVICE, "The CUDA driver failed: %s.", error) : DDP_OK;
}

ddp_status call_read(call *self, size_t operand, void *out, size_t bytes) {
    const void *in = call_operand(self, operand);
    if (self->options.device_type == DDP_DEVICE_CUDA)
        return check_driver(self, cuda_read(out, in, bytes, self->options.stream));
    memcpy(out, in, bytes);
    return DDP_OK;
}

ddp_status call_write(call *self, size_t result, const void *in, size_t bytes) {
    void *out = call_result(self, result);
    if (self->options.device_type == DDP_DEVICE_CUDA)
        return check_driver(self, cuda_write(out, in, bytes, self->options.stream));
    memcpy(out, in, bytes);
    return DDP_OK;
}

ddp_status call_keep(call *self, ddp_status status) {
    if (status == DDP_OK || self->problem[0]) return status;
    return call_fail(self, status, "%s", lib.ddp_last_error());
}

ddp_status call_refuse(call *self, ddp_status status) {
    if (call_keep(self, status) != DDP_OK) lib.ddp_comm_refuse(self->team->comm, self->problem);
    return status;
}

ddp_status call_abort(call *self, ddp_status status) {
    if (call_keep(self, status) != DDP_OK) lib.ddp_comm_abort(self->team->comm, self->problem);
    return status;
}

/* Never "resource exhausted", which JAX explains as a lack of the device's memory. */
static int xla_code(ddp_status status) {
    if (status == DDP_ERROR_ARGUMENT) return XLA_INVALID_ARGUMENT;
    if (status == DDP_ERROR_TIMEOUT) return XLA_DEADLINE_EXCEEDED;
    return status == DDP_ERROR_STATE ? XLA_FAILED_PRECONDITION : XLA_ABORTED;
}

/* _order.py takes the message apart again. */
static xla_error *make_error(call *self, ddp_status status) {
    char message[sizeof self->problem + 64];
    call_keep(self, status);
    (void)snprintf(message, sizeof message, "libddp: %s [%s]", self->problem,
                   lib.ddp_status_name(status));
    xla_error_request request = {END_OF(xla_error_request, code), NULL, message, xla_code(status)};
    return self->frame->api->create_error(&request);
}

static bool read_leaves(call *self) {
    self->leaves = call_table(self, "leaves", XLA_INT64, sizeof(leaf), &self->leaf_count);
    int64_t count = (int64_t)self->leaf_count;
    return self->frame->operands.count > count || self->frame->results.count > count;
}

static xla_error *run(call *self, call_body body) {
    const team_name *name = call_struct(self, "team", XLA_INT64, sizeof *name);
    if (!name || !read_leaves(self)) return make_error(self, call_fail_malformed(self));
    self->team = team_enter(name->number);
    if (!self->team) {
        return make_error(self, call_fail(self, DDP_ERROR_STATE,
                                          "The communicator that this function was traced with is "
                                          "closed. Pass a new one, or call jax.clear_caches()."));
    }
    bool fits = lib.ddp_comm_size(self->team->comm) == name->size;
    ddp_status status = fits ? body(self) : call_refuse(self, call_fail_malformed(self));
    xla_error *error = status == DDP_OK ? NULL : make_error(self, status);
    team_leave(self->team);
    return error;
}

static xla_error *run_on_device(call *self, call_body body) {
    xla_stream_request request = {END_OF(xla_stream_request, stream), NULL, self->frame->context,
                                  NULL};
    xla_error *error = self->frame->api->get_stream(&request);
    if (error) return error;
    self->options.stream = request.stream;
    ddp_status status = check_driver(self, cuda_current_device(&self->options.device_index));
    return status == DDP_OK ? run(self, body) : make_error(self, status);
}

xla_error *call_handle(const xla_frame *frame, ddp_device_type device_type, call_body body) {
    if (frame->extensions && frame->extensions->type == XLA_EXTENSION_METADATA) {
        xla_metadata *answer = ((xla_metadata_extension *)frame->extensions)->metadata;
        answer->version =
            (xla_version){END_OF(xla_version, minor), NULL, XLA_VERSION_MAJOR, XLA_VERSION_MINOR};
        answer->traits = 0; /* so XLA keeps the call out of CUDA graphs */
        return NULL;
    }
    call self;
    self.frame = frame;
    self.options =
        (ddp_call_options){.struct_size = sizeof self.options, .device_type = device_type};
    self.leaves = NULL;
    self.leaf_count = 0;
    self.problem[0] = '\0';
    return device_type == DDP_DEVICE_CUDA ? run_on_device(&self, body) : run(&self, body);
}
