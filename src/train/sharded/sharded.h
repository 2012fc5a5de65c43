/* The sharded optimizer. Rank r owns slice r of every bucket: it reduces that while the backward
 * pass goes on, and later updates the parameters there, which the others then pull. */
#ifndef DDP_TRAIN_SHARDED_SHARDED_H
#define DDP_TRAIN_SHARDED_SHARDED_H

#include "train/piece.h"
#include "train/strategy.h"

typedef struct shards {
    span *slices;            /* for each bucket, by rank; from the bucket's start */
    optimizer_piece *pieces; /* this rank's, by tensor */
    span *tensor_parts;      /* by rank, for the tensor whose state is being gathered */
    bool is_shown;           /* the caller knows where its gradients lie, so clipping cannot wait */
} shards;

extern const strategy_functions sharded_strategy;

static inline shards *shards_of(const ddp_buckets *set) { return set->strategy_state; }

static inline const span *slices_of(const bucket *whole) {
    return shards_of(whole->set)->slices +
           (size_t)bucket_index(whole) * (size_t)whole->set->comm->size;
}

/* sharded.c: a rank's part of a tensor, in bytes from its start. */
span sharded_part(const ddp_buckets *set, const gradient *tensor, int rank);

/* publish.c */
ddp_status sharded_prepare_update(ddp_buckets *set);
void sharded_launch_update_locked(ddp_buckets *set);
ddp_status sharded_publish_on_device(ddp_buckets *set, ddp_work **handle);

/* state.c */
ddp_status sharded_gather_state(ddp_buckets *set, int32_t index, ddp_optimizer_state *state);
ddp_status sharded_load_state(ddp_buckets *set, int32_t index, const ddp_optimizer_state *state);
size_t sharded_state_bytes(const ddp_buckets *set);

#endif
