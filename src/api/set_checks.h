/* Checks that the exported functions of bucket sets share. */
#ifndef DDP_API_SET_CHECKS_H
#define DDP_API_SET_CHECKS_H

#include "api/checks.h"
#include "train/buckets.h"

static inline ddp_status check_set(const ddp_buckets *set, const char *function) {
    return set ? check_comm(set->comm, function) : check_not_null(set, function, "buckets");
}

static inline ddp_status check_committed(const ddp_buckets *set, const char *function) {
    ddp_status status = check_set(set, function);
    if (status != DDP_OK || set->is_committed) return status;
    return status_fail(DDP_ERROR_STATE,
                       "%s: the set is not committed. Call ddp_buckets_commit first.", function);
}

static inline ddp_status check_index(int32_t index, int32_t count, const char *function,
                                     const char *things) {
    if (index >= 0 && index < count) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT, "%s: index %d is out of range: the set has %d %s.",
                       function, index, count, things);
}

#endif
