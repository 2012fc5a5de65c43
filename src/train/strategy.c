#include "train/strategy.h"

#include "train/server/strategies.h"
#include "train/sharded/sharded.h"

static const strategy_functions allreduce_strategy = {.name = "allreduce"};

const strategy_functions *strategy_find(ddp_strategy strategy) {
    switch (strategy) {
    case DDP_STRATEGY_ALLREDUCE:
        return &allreduce_strategy;
    case DDP_STRATEGY_SHARDED:
    case DDP_STRATEGY_SHARDED_GRADIENTS:
        return &sharded_strategy;
    case DDP_STRATEGY_PARAMETER_SERVER:
        return &parameter_server_strategy;
    case DDP_STRATEGY_BYTEPS:
        return &byteps_strategy;
    default:
        return NULL;
    }
}
