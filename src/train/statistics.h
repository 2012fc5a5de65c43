/* Makes the public statistics, and combines those of all ranks. */
#ifndef DDP_TRAIN_STATISTICS_H
#define DDP_TRAIN_STATISTICS_H

#include "kernels/reduce.h"

/* Adds what was found in values that are still multiplied by `scale`. */
static inline void stats_add_unscaled(reduce_stats *total, const reduce_stats *found,
                                      double scale) {
    total->sum_of_squares += found->sum_of_squares / scale / scale;
    if (found->max_abs / scale > total->max_abs) total->max_abs = found->max_abs / scale;
    total->not_finite |= found->not_finite;
}

/* With no tensor or rank named. */
ddp_statistics statistics_from(const reduce_stats *found);
void statistics_blame(ddp_statistics *statistics, int32_t tensor, const char *name);

/* Collective, as ddp_combine_statistics. */
ddp_status statistics_combine(ddp_comm *comm, ddp_statistics *statistics);

#endif
