/* Exported functions that make a communicator from another. */
#include "comm/derive.h"

#include "api/checks.h"
#include "base/limits.h"
#include "comm/comm.h"

ddp_status ddp_comm_split(ddp_comm *comm, int32_t colour, int32_t key, ddp_comm **derived) {
    if (derived) *derived = NULL;
    ddp_status status = check_comm(comm, __func__);
    if (status != DDP_OK) return status;
    status = check_not_null((const void *)derived, __func__, "derived");
    if (status == DDP_OK && colour < DDP_NO_COLOUR) {
        status = status_fail(DDP_ERROR_ARGUMENT,
                             "%s: colour %d is negative. Give 0 or more, or DDP_NO_COLOUR.",
                             __func__, colour);
    }
    if (status == DDP_OK) return derive_split(comm, colour, key, derived);
    comm_refuse(comm, status_message());
    return status;
}

static ddp_status check_members(const ddp_comm *comm, const int32_t *ranks, int32_t count,
                                const char *function) {
    if (count < 1) {
        return status_fail(DDP_ERROR_ARGUMENT, "%s: count is %d. List at least this rank.",
                           function, count);
    }
    bool is_listed[LIMIT_RANKS] = {false};
    ddp_status status = check_not_null(ranks, function, "ranks");
    for (int32_t i = 0; status == DDP_OK && i < count; i++) {
        status = check_rank(comm, ranks[i], function, "member");
        if (status == DDP_OK && is_listed[ranks[i]]) {
            status =
                status_fail(DDP_ERROR_ARGUMENT, "%s: rank %d is listed twice.", function, ranks[i]);
        }
        if (status == DDP_OK) is_listed[ranks[i]] = true;
    }
    if (status != DDP_OK || is_listed[comm->rank]) return status;
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: this rank, %d, is not listed. Call it only on the members.", function,
                       comm->rank);
}

ddp_status ddp_comm_subset(ddp_comm *comm, const int32_t *ranks, int32_t count,
                           ddp_comm **derived) {
    if (derived) *derived = NULL;
    ddp_status status = check_comm(comm, __func__);
    if (status == DDP_OK) status = check_not_null((const void *)derived, __func__, "derived");
    if (status == DDP_OK) status = check_members(comm, ranks, count, __func__);
    return status == DDP_OK ? derive_subset(comm, ranks, count, derived) : status;
}
