/* The second phase of a step in a set that holds parameters, as far as all strategies share it. */
#ifndef DDP_TRAIN_UPDATE_H
#define DDP_TRAIN_UPDATE_H

#include "train/strategy.h"

/* Makes room for that many groups in set->update, which the caller then fills. */
ddp_status update_reserve_groups(ddp_buckets *set, size_t count);

/* As ddp_buckets_update, with checked groups in set->update. */
ddp_status update_apply(ddp_buckets *set, const int32_t *group_of, ddp_work **handle);

/* Leaves a clipping pass to the update, and gives the statistics that it will lead to. */
void update_defer_clipping(ddp_buckets *set, tensor_pass pass);

/* Collective, as ddp_buckets_load_state. */
ddp_status update_load_state(ddp_buckets *set, int32_t index, ddp_optimizer_state state);

/* Makes the exchange that poisons the communicator unless all ranks have the same settings and
 * clipping. The caller submits it to the communicator's order. */
ddp_work *update_prepare_agreement_locked(ddp_buckets *set);

/* NULL for a tensor that this update leaves alone. */
static inline const ddp_optimizer *update_settings_of(const ddp_buckets *set, int32_t index) {
    int32_t group = set->tensors[index].group;
    return group < 0 ? NULL : &set->update.groups[group];
}

/* With the loss scale, which float16 gradients still carry. */
static inline gradient_treatment update_treatment_of(const ddp_buckets *set, ddp_dtype dtype) {
    gradient_treatment treatment = set->update.treatment;
    treatment.factor /= step_remaining_scale(set, dtype);
    return treatment;
}

#endif
