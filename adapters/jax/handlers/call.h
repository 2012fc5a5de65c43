/* One custom call from XLA. _calls.py writes what this reads.
 *
 * The leaves come first among the operands, the results or both, and the token last. */
#ifndef DDP_JAX_CALL_H
#define DDP_JAX_CALL_H

#include "teams.h"
#include "xla_api.h"

typedef struct {
    int64_t dtype, count; /* as libddp takes them */
} leaf;

typedef struct {
    const xla_frame *frame;
    team *team;
    ddp_call_options options; /* with the device and its stream */
    const leaf *leaves;
    size_t leaf_count;
    char problem[2048]; /* empty while the message is ddp_last_error() */
} call;

typedef ddp_status (*call_body)(call *self);

/* Answers XLA's question about versions, or runs the body and turns its failure into XLA's. */
xla_error *call_handle(const xla_frame *frame, ddp_device_type device_type, call_body body);

/* Defines the two functions that _handlers.py registers under one name. */
#define CALL_HANDLERS(on_cpu, on_cuda, body)                                                       \
    EXPORTED xla_error *on_cpu(const xla_frame *frame);                                            \
    EXPORTED xla_error *on_cuda(const xla_frame *frame);                                           \
    xla_error *on_cpu(const xla_frame *frame) {                                                    \
        return call_handle(frame, DDP_DEVICE_HOST, body);                                          \
    }                                                                                              \
    xla_error *on_cuda(const xla_frame *frame) { return call_handle(frame, DDP_DEVICE_CUDA, body); }

static inline void *call_operand(const call *self, size_t index) {
    return self->frame->operands.buffers[index]->data;
}

static inline void *call_result(const call *self, size_t index) {
    return self->frame->results.buffers[index]->data;
}

/* Attributes by name. Null if there is none of that type and size. */
const void *call_struct(const call *self, const char *name, int xla_dtype, size_t bytes);
const void *call_table(const call *self, const char *name, int xla_dtype, size_t row_bytes,
                       size_t *rows);
const xla_text *call_text(const call *self, const char *name);

/* Copy a few bytes from an operand and to a result, wherever those lie. */
ddp_status call_read(call *self, size_t operand, void *out, size_t bytes);
ddp_status call_write(call *self, size_t result, const void *in, size_t bytes);

/* Each returns the status of a failure. */
ddp_status call_fail(call *self, ddp_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
ddp_status call_fail_malformed(call *self);
ddp_status call_fail_no_memory(call *self);

/* Saves the library's message, which its next call may overwrite. Returns the status. */
ddp_status call_keep(call *self, ddp_status status);

/* For a failure of this rank alone, which the others would wait out: the first is for one before
 * the collective has begun, the second for one in the middle. Both return the status. */
ddp_status call_refuse(call *self, ddp_status status);
ddp_status call_abort(call *self, ddp_status status);

#endif
