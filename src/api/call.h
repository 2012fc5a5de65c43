/* From the arguments of a collective, a send or a receive to its submission. */
#ifndef DDP_API_CALL_H
#define DDP_API_CALL_H

#include "comm/types.h"

/* One of a call's two buffers, as the caller gave it. */
typedef struct buffer_arguments {
    const void *data;
    const size_t *counts, *offsets; /* if varied, and if it has a block for each rank */
} buffer_arguments;

/* Fields that a kind does not have are zero. */
typedef struct call_arguments {
    const char *function;
    uint8_t kind;
    bool is_varied;
    buffer_arguments in, out;
    size_t count; /* of a block; if varied, of the buffer that holds only one */
    ddp_dtype dtype;
    ddp_op op;
    int32_t root;
    int32_t peer, tag;
    ddp_message *message;
} call_arguments;

/* Checks the call, and runs it, adds it to a group, or refuses it. */
ddp_status call_make(ddp_comm *comm, const call_arguments *given, const ddp_call_options *options,
                     ddp_work **work);

/* blocks.c: checks a call's buffers, and describes them in `asked`, whose signature has all but the
 * counts. May leave storage there, also on failure. */
ddp_status blocks_describe(ddp_comm *comm, const call_arguments *given, submission *asked);

#endif
