/* Variants: "private" buffers, "shared" ones from ddp_mem_alloc, or a whole step of "buckets". */
#include <string.h>

#include "contender.h"
#include "require.h"
#include "team.h"

enum { TENSOR_COUNT = 1 << 20 }; /* a 1024 x 1024 layer */

static ddp_comm *comm;
static ddp_buckets *buckets;
static bool uses_buckets, uses_shared;

void contender_open(const char *variant) {
    uses_buckets = strcmp(variant, "buckets") == 0;
    uses_shared = strcmp(variant, "shared") == 0;
    require_ok(ddp_comm_create(NULL, &comm));
    if (ddp_comm_rank(comm) != team.rank) team_fail("libddp and the launcher disagree on the rank");
}

static ddp_dtype dtype_of(const collective_call *call) {
    return call->is_bfloat16 ? DDP_BFLOAT16 : DDP_FLOAT32;
}

static const char *prepare_buckets(collective_call *call) {
    size_t count = *call->in_counts;
    call->tensor_count = (count + TENSOR_COUNT - 1) / TENSOR_COUNT;
    if (call->kind != ALLREDUCE) return "buckets only allreduce";
    if (call->tensor_count > MOST_TENSORS) return "too many tensors";
    require_ok(ddp_buckets_create(comm, NULL, &buckets));
    for (size_t at = 0; at < count; at += TENSOR_COUNT) {
        ddp_tensor tensor = {.struct_size = sizeof tensor,
                             .count = count - at < TENSOR_COUNT ? count - at : TENSOR_COUNT,
                             .dtype = dtype_of(call)};
        require_ok(ddp_buckets_declare(buckets, &tensor, NULL));
    }
    require_ok(ddp_buckets_commit(buckets));
    for (size_t i = 0; i < call->tensor_count; i++) {
        ddp_region region = {.struct_size = sizeof region};
        require_ok(ddp_buckets_gradient(buckets, (int32_t)i, &region));
        call->tensors[i].data = region.data;
        call->tensors[i].count = region.count;
    }
    return NULL;
}

const char *contender_prepare(collective_call *call) {
    if (uses_buckets) return prepare_buckets(call);
    if (uses_shared) {
        void *memory = NULL;
        require_ok(ddp_mem_alloc(comm, call_bytes(call), NULL, &memory));
        call_place(call, memory);
    } else {
        call_allocate_private(call);
    }
    return NULL;
}

static ddp_status run_bucket_step(const collective_call *call) {
    /* The multiplier turns the weighted mean into the sum that the harness checks. */
    require_ok(ddp_buckets_begin(buckets, 16, 16 * team.ranks, 1));
    for (size_t i = call->tensor_count; i-- > 0;)
        require_ok(ddp_buckets_ready(buckets, (int32_t)i));
    return ddp_buckets_finish(buckets, NULL);
}

static ddp_status run_collective(const collective_call *call) {
    const ddp_dtype type = dtype_of(call);
    char *in = call->in, *out = call->out;
    const size_t *sent = call->in_counts, *got = call->out_counts;
    switch (call->kind) {
    case BARRIER:
        return ddp_barrier(comm, NULL, NULL);
    case BROADCAST:
        return ddp_broadcast(comm, out, out, *got, type, ROOT, NULL, NULL);
    case ALLREDUCE:
        return ddp_allreduce(comm, in, out, *sent, type, DDP_SUM, NULL, NULL);
    case REDUCE:
        return ddp_reduce(comm, in, out, *sent, type, DDP_SUM, ROOT, NULL, NULL);
    case ALLGATHER:
        return ddp_allgather(comm, in, out, *sent, type, NULL, NULL);
    case REDUCE_SCATTER:
        return ddp_reduce_scatter(comm, in, out, *got, type, DDP_SUM, NULL, NULL);
    case GATHER:
        return ddp_gather(comm, in, out, *sent, type, ROOT, NULL, NULL);
    case SCATTER:
        return ddp_scatter(comm, in, out, *got, type, ROOT, NULL, NULL);
    case ALLTOALL:
        return ddp_alltoall(comm, in, out, *sent, type, NULL, NULL);
    case ALLGATHERV:
        return ddp_allgatherv(comm, in, out, got, NULL, type, NULL, NULL);
    case REDUCE_SCATTERV:
        return ddp_reduce_scatterv(comm, in, sent, NULL, out, type, DDP_SUM, NULL, NULL);
    case GATHERV:
        return ddp_gatherv(comm, in, *sent, out, got, NULL, type, ROOT, NULL, NULL);
    case SCATTERV:
        return ddp_scatterv(comm, in, sent, NULL, out, *got, type, ROOT, NULL, NULL);
    default:
        return ddp_alltoallv(comm, in, sent, NULL, out, got, NULL, type, NULL, NULL);
    }
}

void contender_run(const collective_call *call) {
    require_ok(uses_buckets ? run_bucket_step(call) : run_collective(call));
}

void contender_release(collective_call *call) {
    if (uses_buckets) {
        require_ok(ddp_buckets_destroy(buckets));
    } else if (uses_shared) {
        require_ok(ddp_mem_free(call->out));
    } else {
        call_free_private(call);
    }
}

void contender_close(void) { require_ok(ddp_comm_destroy(comm)); }
