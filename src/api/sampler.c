/* Exported functions of the sampler. */
#include "train/sampler.h"

#include <inttypes.h>

#include "api/checks.h"

static ddp_status read_sampler(ddp_sampler *ours, const ddp_sampler *theirs, const char *function) {
    ddp_status status = check_not_null(theirs, function, "sampler");
    if (status == DDP_OK) status = read_struct(ours, sizeof *ours, theirs, function, "sampler");
    if (status == DDP_OK) {
        status = check_known_bits(ours->flags, DDP_SAMPLER_SHUFFLE | DDP_SAMPLER_DROP_LAST,
                                  function, "sampler->flags");
    }
    if (status != DDP_OK) return status;
    if (ours->batch_size == 0) ours->batch_size = 1;
    if (ours->ranks == 0) ours->ranks = 1;
    if (ours->ranks < 0) {
        return status_fail(DDP_ERROR_ARGUMENT, "%s: ranks is %d. It must be 1 or more.", function,
                           ours->ranks);
    }
    if (ours->batch_size > UINT64_MAX / (uint64_t)ours->ranks) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: %d batches of %zu do not fit in 64 bits. Use a smaller batch_size.",
                           function, ours->ranks, ours->batch_size);
    }
    if (ours->start > ours->count) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: start is %" PRIu64 ". It can be at most the count, %" PRIu64 ".",
                           function, ours->start, ours->count);
    }
    return DDP_OK;
}

ddp_status ddp_sampler_steps(const ddp_sampler *sampler, uint64_t *steps) {
    ddp_sampler ours;
    ddp_status status = check_not_null(steps, __func__, "steps");
    if (status == DDP_OK) status = read_sampler(&ours, sampler, __func__);
    if (status == DDP_OK) *steps = sampler_steps(&ours);
    return status;
}

ddp_status ddp_sampler_batch(const ddp_sampler *sampler, uint64_t step, int32_t rank,
                             uint64_t *indices, size_t *count) {
    ddp_sampler ours;
    ddp_status status = check_not_null(indices, __func__, "indices");
    if (status == DDP_OK) status = check_not_null(count, __func__, "count");
    if (status == DDP_OK) status = read_sampler(&ours, sampler, __func__);
    if (status != DDP_OK) return status;
    if (rank < 0 || rank >= ours.ranks) {
        return status_fail(DDP_ERROR_ARGUMENT, "%s: rank is %d, but the ranks are 0 to %d.",
                           __func__, rank, ours.ranks - 1);
    }
    *count = sampler_batch(&ours, step, rank, indices);
    return DDP_OK;
}
