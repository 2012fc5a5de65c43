/* From the arguments of a collective, a send or a receive to its submission. */
#ifndef DDP_API_CALL_H
#define DDP_API_CALL_H

#include "comm/types.h"

/* For a buffer of a varied call that has a block for each rank. */
typedef struct block_list {
    const size_t *counts, *offsets;
} block_list;

typedef struct block_lists {
    block_list in, out;
} block_lists;

/* Fields that a kind does not have are zero. At over 80 bytes, GCC would clear it with a string
 * instruction, which shows in the smallest operations. */
typedef struct call_arguments {
    const char *function;
    const void *in;
    void *out;
    const block_lists *varied; /* NULL if all blocks are equal */
    size_t count;              /* of a block; if varied, of the buffer that holds only one */
    ddp_message *message;
    ddp_dtype dtype;
    ddp_op op;
    int32_t root;
    int32_t peer, tag;
    uint8_t kind;
} call_arguments;

/* Checks the call, and runs it, adds it to a group, or refuses it. */
ddp_status call_make(ddp_comm *comm, const call_arguments *given, const ddp_call_options *options,
                     ddp_work **work);

/* blocks.c: checks a call's buffers, and describes them in `asked`, whose signature has all but the
 * counts. May leave storage there, also on failure. */
ddp_status blocks_describe(ddp_comm *comm, const call_arguments *given, submission *asked);

#endif
