/* Variants: "private" buffers, "shared" ones from ddp_mem_alloc, or a whole step of "buckets". */
#include <stdbool.h>
#include <string.h>

#include "harness.h"
#include "require.h"

enum { TENSOR_COUNT = 1 << 20 }; /* a 1024 x 1024 layer */

static ddp_comm *comm;
static ddp_buckets *buckets;
static bool uses_buckets, uses_shared;

void contender_open(const char *variant, int rank) {
    uses_buckets = strcmp(variant, "buckets") == 0;
    uses_shared = strcmp(variant, "shared") == 0;
    require_ok(ddp_comm_create(NULL, &comm));
    if (ddp_comm_rank(comm) != rank) harness_fail("libddp and the launcher disagree on the rank");
}

static void allocate_buckets(size_t count, buffer_parts *buffer) {
    buffer->part_count = (count + TENSOR_COUNT - 1) / TENSOR_COUNT;
    if (buffer->part_count > MOST_PARTS) harness_fail("too many tensors");
    require_ok(ddp_buckets_create(comm, NULL, &buckets));
    for (size_t at = 0; at < count; at += TENSOR_COUNT) {
        ddp_tensor tensor = {.struct_size = sizeof tensor,
                             .count = count - at < TENSOR_COUNT ? count - at : TENSOR_COUNT,
                             .dtype = DDP_FLOAT32};
        require_ok(ddp_buckets_declare(buckets, &tensor, NULL));
    }
    require_ok(ddp_buckets_commit(buckets));
    for (size_t i = 0; i < buffer->part_count; i++) {
        ddp_region region = {.struct_size = sizeof region};
        require_ok(ddp_buckets_tensor(buckets, (int32_t)i, &region));
        buffer->parts[i].data = region.data;
        buffer->parts[i].count = region.count;
    }
}

void contender_allocate(size_t count, buffer_parts *buffer) {
    if (uses_buckets) {
        allocate_buckets(count, buffer);
    } else if (uses_shared) {
        void *data = NULL;
        require_ok(ddp_mem_alloc(comm, count * sizeof(float), NULL, &data));
        harness_set_one_part(buffer, data, count);
    } else {
        harness_set_one_part(buffer, harness_allocate_private(count), count);
    }
}

void contender_allreduce(const buffer_parts *buffer) {
    if (!uses_buckets) {
        float *data = buffer->parts[0].data;
        size_t count = buffer->parts[0].count;
        require_ok(ddp_allreduce(comm, data, data, count, DDP_FLOAT32, DDP_SUM, NULL, NULL));
        return;
    }
    /* The multiplier turns the weighted mean into the sum that the harness checks. */
    require_ok(ddp_buckets_begin(buckets, 16, 16 * RANKS, 1));
    for (size_t i = buffer->part_count; i-- > 0;)
        require_ok(ddp_buckets_ready(buckets, (int32_t)i));
    require_ok(ddp_buckets_finish(buckets, NULL));
}

static ddp_status run_collective(const collective_call *call) {
    const ddp_dtype type = DDP_FLOAT32;
    float *in = call->in, *out = call->out;
    const size_t *sent = call->in_counts, *got = call->out_counts;
    switch (call->kind) {
    case BROADCAST:
        return ddp_broadcast(comm, out, out, *got, type, 0, NULL, NULL);
    case ALLREDUCE:
        return ddp_allreduce(comm, in, out, *sent, type, DDP_SUM, NULL, NULL);
    case REDUCE:
        return ddp_reduce(comm, in, out, *sent, type, DDP_SUM, 0, NULL, NULL);
    case ALLGATHER:
        return ddp_allgather(comm, in, out, *sent, type, NULL, NULL);
    case REDUCE_SCATTER:
        return ddp_reduce_scatter(comm, in, out, *got, type, DDP_SUM, NULL, NULL);
    case GATHER:
        return ddp_gather(comm, in, out, *sent, type, 0, NULL, NULL);
    case SCATTER:
        return ddp_scatter(comm, in, out, *got, type, 0, NULL, NULL);
    case ALLTOALL:
        return ddp_alltoall(comm, in, out, *sent, type, NULL, NULL);
    case ALLGATHERV:
        return ddp_allgatherv(comm, in, out, got, NULL, type, NULL, NULL);
    case REDUCE_SCATTERV:
        return ddp_reduce_scatterv(comm, in, sent, NULL, out, type, DDP_SUM, NULL, NULL);
    case GATHERV:
        return ddp_gatherv(comm, in, *sent, out, got, NULL, type, 0, NULL, NULL);
    case SCATTERV:
        return ddp_scatterv(comm, in, sent, NULL, out, *got, type, 0, NULL, NULL);
    default:
        return ddp_alltoallv(comm, in, sent, NULL, out, got, NULL, type, NULL, NULL);
    }
}

void contender_collective(const collective_call *call) { require_ok(run_collective(call)); }

void contender_free(const buffer_parts *buffer) {
    if (uses_buckets) {
        require_ok(ddp_buckets_destroy(buckets));
    } else if (uses_shared) {
        require_ok(ddp_mem_free(buffer->parts[0].data));
    } else {
        free(buffer->parts[0].data);
    }
}

void contender_close(void) { require_ok(ddp_comm_destroy(comm)); }
