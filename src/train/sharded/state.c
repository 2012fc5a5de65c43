/* Gathers a tensor's optimizer state from its owners, and deals it out again. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "comm/comm.h"
#include "train/sharded/sharded.h"

static size_t state_element(const gradient *tensor) {
    return dtype_size(state_dtype(tensor->dtype));
}

/* The purpose is part of the signature, so ranks that mean different tensors are told so. */
static ddp_status gather_array(ddp_buckets *set, int32_t index, piece_array which, char *whole) {
    const gradient *tensor = &set->tensors[index];
    shards *self = shards_of(set);
    size_t widening = state_element(tensor) / dtype_size(tensor->dtype);
    for (int rank = 0; rank < set->comm->size; rank++) {
        span part = sharded_part(set, tensor, rank);
        self->tensor_parts[rank] = (span){part.offset * widening, part.bytes * widening};
    }
    span own = self->tensor_parts[set->comm->rank];
    piece_read(&self->pieces[index], set->kernels, which, whole + own.offset);

    submission asked = {0};
    const signature gather = {.kind = COLLECTIVE_ALLGATHER,
                              .dtype = (uint8_t)state_dtype(tensor->dtype),
                              .flags = SIGNATURE_VARIED,
                              .count = tensor->count};
    collective_init(&asked.call, gather, whole + own.offset, whole);
    asked.call.bytes = own.bytes;
    asked.call.out_blocks = self->tensor_parts;
    collective_set_purpose(&asked.call, "gathering of tensor %" PRId32 " in bucket set %" PRIu64,
                           index, set->id);
    return comm_run(set->comm, &asked, "ddp_buckets_gather_state", NULL);
}

ddp_status sharded_gather_state(ddp_buckets *set, int32_t index, ddp_optimizer_state *state) {
    const gradient *tensor = &set->tensors[index];
    /* Pages that are not touched cost nothing, so this is free for a rank that wants everything. */
    char *unwanted = malloc(tensor->count * state_element(tensor) + 1);
    if (!unwanted) {
        ddp_status status = status_fail_errno(ENOMEM, "Cannot gather the optimizer's state");
        comm_refuse(set->comm, status_message());
        return status;
    }
    ddp_status status = DDP_OK;
    for (piece_array which = 0; status == DDP_OK && which < PIECE_ARRAYS; which++) {
        char *wanted = state_array(state, which);
        status = gather_array(set, index, which, wanted ? wanted : unwanted);
    }
    free(unwanted);
    state->updates = shards_of(set)->pieces[index].updates;
    return status;
}

static void *from_piece(void *whole, size_t offset) {
    return whole ? (char *)whole + offset : NULL;
}

ddp_status sharded_load_state(ddp_buckets *set, int32_t index, const ddp_optimizer_state *state) {
    optimizer_piece *own = &shards_of(set)->pieces[index];
    size_t offset = own->offset * state_element(&set->tensors[index]);
    const ddp_optimizer_state share = {.updates = state->updates,
                                       .master = from_piece(state->master, offset),
                                       .first_moment = from_piece(state->first_moment, offset),
                                       .second_moment = from_piece(state->second_moment, offset)};
    ddp_status status = piece_reserve_state(own, &share);
    if (status != DDP_OK) {
        comm_refuse(set->comm, status_message());
        return status;
    }
    submission asked = {0};
    collective_init(&asked.call, (signature){.kind = COLLECTIVE_BARRIER}, NULL, NULL);
    collective_set_purpose(&asked.call,
                           "loading of tensor %" PRId32 " at update %" PRId64 " in bucket set "
                           "%" PRIu64,
                           index, state->updates, set->id);
    status = comm_run(set->comm, &asked, "ddp_buckets_load_state", NULL);
    if (status == DDP_OK) piece_load(own, set->kernels, &share);
    return status;
}

size_t sharded_state_bytes(const ddp_buckets *set) {
    size_t bytes = 0;
    for (int32_t i = 0; i < set->tensor_count; i++)
        bytes += piece_state_bytes(&shards_of(set)->pieces[i]);
    return bytes;
}
