#include "train/statistics.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "base/text.h"
#include "comm/comm.h"

static const char function[] = "ddp_combine_statistics";

ddp_statistics statistics_from(const reduce_stats *found) {
    return (ddp_statistics){.struct_size = sizeof(ddp_statistics),
                            .sum_of_squares = found->not_finite ? INFINITY : found->sum_of_squares,
                            .max_abs = found->not_finite ? INFINITY : found->max_abs,
                            .not_finite = found->not_finite,
                            .tensor = -1,
                            .rank = -1};
}

void statistics_blame(ddp_statistics *statistics, int32_t tensor, const char *name) {
    statistics->tensor = tensor;
    text_copy_printable(statistics->name, sizeof statistics->name, name);
}

/* In rank order, so that every rank gets the same bits. */
static ddp_statistics add_up(const ddp_statistics *all, int size) {
    reduce_stats total = {0};
    for (int rank = 0; rank < size; rank++) {
        const ddp_statistics *theirs = &all[rank];
        if (theirs->not_finite) {
            ddp_statistics found = statistics_from(&(reduce_stats){.not_finite = true});
            statistics_blame(&found, theirs->tensor, theirs->name);
            found.rank = theirs->rank >= 0 ? theirs->rank : rank;
            return found;
        }
        total.sum_of_squares += theirs->sum_of_squares;
        if (theirs->max_abs > total.max_abs) total.max_abs = theirs->max_abs;
    }
    return statistics_from(&total);
}

ddp_status statistics_combine(ddp_comm *comm, ddp_statistics *statistics) {
    ddp_statistics *all = calloc((size_t)comm->size, sizeof *all);
    if (!all) {
        ddp_status status = status_fail_errno(ENOMEM, "Cannot combine the ranks' statistics");
        comm_refuse(comm, status_message());
        return status;
    }
    collective purpose = {.signature.flags = SIGNATURE_CHECKS};
    collective_set_purpose(&purpose, "combination of statistics");
    ddp_status status = comm_exchange(comm, &purpose, statistics, all, sizeof *all, function);
    if (status == DDP_OK) {
        float_mode callers = float_mode_set_default();
        *statistics = add_up(all, comm->size);
        float_mode_restore(callers);
    }
    free(all);
    return status;
}
