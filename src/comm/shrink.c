#include "comm/shrink.h"

#include <errno.h>
#include <stdlib.h>

#include "comm/comm.h"
#include "comm/derive.h"
#include "comm/election.h"
#include "comm/stop.h"

/* Ranks that have not failed yet do so now, and so come to shrink too. */
static ddp_status begin(ddp_comm *failed) {
    context_lock(failed->context);
    bool is_first = !failed->has_shrunk;
    failed->has_shrunk = true;
    comm_fail_here_locked(failed, DDP_ERROR_ABORTED, "called ddp_comm_shrink.");
    context_unlock(failed->context);
    if (is_first) return DDP_OK;
    return status_fail(DDP_ERROR_STATE, "ddp_comm_shrink: this communicator has been shrunk "
                                        "before. Shrink the one that came of it.");
}

/* If a survivor dies while they meet, some may have the new communicator already. Those shrink it
 * at its first failure, and the others do so here, where they all come together again. */
ddp_status shrink_comm(ddp_comm *failed, int64_t progress, double timeout, ddp_comm **shrunk,
                       int32_t *furthest) {
    survivors chosen = {.ranks = calloc((size_t)failed->size, sizeof *chosen.ranks)};
    if (!chosen.ranks) return status_fail_errno(ENOMEM, "ddp_comm_shrink: cannot list the ranks");
    ddp_status status = DDP_OK;
    ddp_comm *next = NULL;
    do {
        ddp_comm *current = next ? next : failed;
        next = NULL;
        status = begin(current);
        if (status == DDP_OK) status = election_hold(current, progress, timeout, &chosen);
        if (status == DDP_OK)
            status = derive_survivors(current, chosen.ranks, chosen.count, timeout, &next);
        if (current != failed) comm_destroy(current);
    } while (next && (status == DDP_ERROR_PEER_LOST || status == DDP_ERROR_TIMEOUT ||
                      status == DDP_ERROR_ABORTED));
    free(chosen.ranks);
    if (status == DDP_OK) {
        if (stop_take_request(failed)) stop_request(next);
        *shrunk = next;
        *furthest = chosen.furthest;
    } else if (next) {
        comm_destroy(next);
    }
    return status;
}
