/* The strategies in which servers sum the gradients. */
#ifndef DDP_TRAIN_SERVER_STRATEGIES_H
#define DDP_TRAIN_SERVER_STRATEGIES_H

#include "train/strategy.h"

extern const strategy_functions parameter_server_strategy, byteps_strategy;

/* For an asynchronous set, as ddp_buckets_settle and ddp_buckets_lost_workers. */
ddp_status workers_settle(ddp_buckets *set);
size_t workers_list_lost(ddp_buckets *set, int32_t *ranks, size_t capacity);

#endif
