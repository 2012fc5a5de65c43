/* What differs between the strategies of a bucket set. Arguments and the order of calls have been
 * checked when these run. */
#ifndef DDP_TRAIN_STRATEGY_H
#define DDP_TRAIN_STRATEGY_H

#include "train/buckets.h"

/* A function that a strategy has no use for is NULL. */
struct strategy_functions {
    const char *name;      /* for messages */
    bool holds_parameters; /* in set->parameters, laid out as the gradients are */
    bool has_servers;      /* its buckets end in a queue of its own, as substitutions do */

    /* The part of commit that can fail on this rank alone, once the buckets have their memory. */
    ddp_status (*prepare)(ddp_buckets *set);
    /* Collective, once the ranks agree on the set. A failure reaches all of them. */
    ddp_status (*connect)(ddp_buckets *set);
    /* Frees set->strategy_state, also after a commit that failed anywhere. */
    void (*release)(ddp_buckets *set);
    /* Submits a bucket's reduction on the host, which has been prepared as an allreduce. */
    void (*launch_locked)(bucket *next);
    /* For an asynchronous set: submits what takes the place of the step's last exchanges. */
    void (*conclude_alone_locked)(ddp_buckets *set);
    /* The first tensor that is not finite in this rank's share of the result, or -1. */
    int32_t (*find_not_finite)(const ddp_buckets *set);

    /* For those that hold parameters. set->update has the settings and the clipping. */
    /* What can fail on this rank alone, which then refuses the update. */
    ddp_status (*prepare_update)(ddp_buckets *set);
    /* Submits the update's operations, each made by step_prepare_locked or counted in
     * unfinished_parts. The update completes with the last. */
    void (*launch_update_locked)(ddp_buckets *set);
    /* For a set on a device: the whole of the update, in place of launching it. */
    ddp_status (*update_on_device)(ddp_buckets *set, ddp_work **handle);
    /* Follows a change of set->update.treatment. */
    void (*note_clipping)(ddp_buckets *set);
    ddp_shard (*shard)(ddp_buckets *set, int32_t index);
    ddp_status (*gather_state)(ddp_buckets *set, int32_t index, ddp_optimizer_state *state);
    /* A master has not been written to the parameter yet. */
    ddp_status (*load_state)(ddp_buckets *set, int32_t index, const ddp_optimizer_state *state);
    size_t (*state_bytes)(const ddp_buckets *set);
};

/* NULL for an unknown one. */
const strategy_functions *strategy_find(ddp_strategy strategy);

#endif
