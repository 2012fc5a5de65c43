/* The buckets for one pytree of gradients. All programs that average the same tree share them. */
#ifndef DDP_JAX_GRADIENT_SET_H
#define DDP_JAX_GRADIENT_SET_H

#include "call.h"

/* As _strategy.py writes it. */
typedef struct {
    int64_t strategy, staleness;
    int64_t owner; /* of the optimizer's state in the set, which no other may share; or 0 */
} set_kind;

struct gradient_set {
    ddp_buckets *buckets;
    set_kind kind;
    uint32_t ticket; /* names the present version of the owner's state; 0 if there is none */
    size_t count;
    ddp_tensor *in_buckets; /* where each leaf lies */
    ddp_tensor *in_xla;     /* the same, for the caller to point at XLA's buffers */
    /* With a strategy that holds parameters: where they lie. */
    ddp_tensor *parameters;
    /* With a sharded one: this rank's parts, and where each starts in its leaf. */
    ddp_tensor *gradient_shards, *parameter_shards;
    size_t *shard_offsets;
    int32_t *bucket_of;
    char *names; /* a line for each leaf */
    size_t name_bytes;
    int32_t device_type, device_index;
    gradient_set *next;
};

static inline bool gradient_set_is_sharded(const gradient_set *self) {
    return self->kind.strategy == DDP_STRATEGY_SHARDED ||
           self->kind.strategy == DDP_STRATEGY_SHARDED_GRADIENTS;
}

/* Collective the first time that the team meets these leaves. That is in program order, so all
 * ranks do it at the same point. */
ddp_status gradient_set_for(call *asked, gradient_set **set);

/* Copy one of the set's lists to the call's first results, and from its operands from `first` on.
 */
ddp_status gradient_set_copy_out(gradient_set *self, call *asked, const ddp_tensor *list);
ddp_status gradient_set_copy_in(gradient_set *self, call *asked, size_t first,
                                const ddp_tensor *list);

/* Takes a whole list, or null. */
void gradient_sets_destroy(gradient_set *first);

#endif
