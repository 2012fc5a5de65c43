/* The handlers around an optimizer that JAX runs on this rank's shards. _sharded.py calls them. */
#include "step.h"

typedef struct {
    uint64_t offset, count;
} place;

/* A result for each leaf. */
static ddp_status report_places(call *self) {
    gradient_set *set = NULL;
    ddp_status status = gradient_set_for(self, &set);
    for (size_t i = 0; status == DDP_OK && i < set->count; i++) {
        place found = {set->shard_offsets[i], set->gradient_shards[i].count};
        status = call_write(self, i, &found, sizeof found);
    }
    return status;
}

/* The program's buffers have the sizes of the shards that it was traced with. */
static ddp_status find_set(call *self, gradient_set **set) {
    ddp_status status = gradient_set_for(self, set);
    if (status != DDP_OK) return status;
    const place *traced = call_struct(self, "places", XLA_INT64, self->leaf_count * sizeof *traced);
    bool fits = traced != NULL;
    for (size_t i = 0; fits && i < self->leaf_count; i++) {
        fits = traced[i].offset == (*set)->shard_offsets[i] &&
               traced[i].count == (*set)->gradient_shards[i].count;
    }
    return fits ? DDP_OK : call_refuse(self, call_fail_malformed(self));
}

/* From whole gradients to shards of their mean. */
static ddp_status scatter(call *self) {
    gradient_set *set = NULL;
    ddp_status status = find_set(self, &set);
    if (status == DDP_OK) status = step_reduce(self, set, NULL);
    return status == DDP_OK ? gradient_set_copy_out(set, self, set->gradient_shards) : status;
}

/* From shards to whole updates, which travel in the parameters' places. */
static ddp_status publish(call *self) {
    gradient_set *set = NULL;
    ddp_status status = find_set(self, &set);
    if (status == DDP_OK)
        status = call_refuse(self, gradient_set_copy_in(set, self, 0, set->parameter_shards));
    if (status == DDP_OK) status = lib.ddp_buckets_update(set->buckets, NULL, 0, NULL, NULL);
    return status == DDP_OK ? gradient_set_copy_out(set, self, set->parameters) : status;
}

CALL_HANDLERS(ddp_jax_places_cpu, ddp_jax_places_cuda, report_places)
CALL_HANDLERS(ddp_jax_scatter_cpu, ddp_jax_scatter_cuda, scatter)
CALL_HANDLERS(ddp_jax_publish_cpu, ddp_jax_publish_cuda, publish)
