#include "train/update.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/text.h"
#include "comm/comm.h"
#include "comm/progress.h"
#include "comm/queue.h"
#include "comm/work.h"
#include "train/piece.h"

static const char update_function[] = "ddp_buckets_update";

ddp_status update_reserve_groups(ddp_buckets *set, size_t count) {
    update *self = &set->update;
    if (count > self->group_capacity) {
        ddp_optimizer *grown = realloc(self->groups, count * sizeof *grown);
        if (!grown) return status_fail_errno(ENOMEM, "Cannot copy the optimizer's settings");
        self->groups = grown;
        self->group_capacity = count;
    }
    self->group_count = count;
    return DDP_OK;
}

static moment_kind moments_for(const ddp_optimizer *group) {
    if (group->kind != DDP_SGD) return MOMENTS_OF_ADAM;
    return optimizer_has_first_moment(group) ? MOMENTS_OF_SGD : MOMENTS_UNCLAIMED;
}

static ddp_status check_same_kind(const ddp_buckets *set, int32_t index) {
    const gradient *tensor = &set->tensors[index];
    const ddp_optimizer *group = update_settings_of(set, index);
    moment_kind wanted = group ? moments_for(group) : MOMENTS_UNCLAIMED;
    if (!wanted || !tensor->moments || wanted == tensor->moments) return DDP_OK;
    char name[128];
    text_copy_printable(name, sizeof name, tensor->name);
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: tensor %" PRId32 " (\"%s\") has the state of %s. To change its "
                       "optimizer, clear that with ddp_buckets_load_state first.",
                       update_function, index, name, wanted == MOMENTS_OF_SGD ? "Adam" : "SGD");
}

static ddp_status assign_groups(ddp_buckets *set, const int32_t *group_of) {
    size_t groups = set->update.group_count;
    for (int32_t i = 0; i < set->tensor_count; i++) {
        int32_t group = groups == 0 ? -1 : 0;
        if (groups > 0 && group_of) group = group_of[i];
        if (group < -1 || group >= (int64_t)groups) {
            return status_fail(DDP_ERROR_ARGUMENT,
                               "%s: group_of[%" PRId32 "] is %" PRId32 ", but there are %zu "
                               "groups. Give the index of one, or -1.",
                               update_function, i, group, groups);
        }
        set->tensors[i].group = group;
    }
    const ddp_step_result *result = &set->step.result;
    for (int32_t i = 0; i < result->unused_count; i++) set->tensors[result->unused[i]].group = -1;
    ddp_status status = DDP_OK;
    for (int32_t i = 0; status == DDP_OK && i < set->tensor_count; i++)
        status = check_same_kind(set, i);
    return status;
}

static void launch_locked(ddp_buckets *set, ddp_work *outcome) {
    for (int32_t i = 0; i < set->tensor_count; i++) {
        const ddp_optimizer *group = update_settings_of(set, i);
        if (group && moments_for(group)) set->tensors[i].moments = moments_for(group);
    }
    set->update.is_spent = true;
    set->step.state = STEP_ENDING;
    set->step.outcome = outcome;
    set->step.unfinished_parts = 1;
    set->strategy->launch_update_locked(set);
    step_end_part_locked(set);
}

ddp_status update_apply(ddp_buckets *set, const int32_t *group_of, ddp_work **handle) {
    ddp_comm *comm = set->comm;
    ddp_status status = assign_groups(set, group_of);
    if (status == DDP_OK) status = set->strategy->prepare_update(set);
    if (status != DDP_OK) {
        buckets_refuse(set);
        return status;
    }
    if (set->device) return set->strategy->update_on_device(set, handle);
    context_lock(comm->context);
    status = comm_check_locked(comm, update_function);
    if (status == DDP_OK && handle) {
        status = comm_create_work_locked(comm, handle);
        if (status == DDP_OK) launch_locked(set, *handle);
        progress_hand_over_locked(comm->context);
    } else if (status == DDP_OK) {
        ddp_work outcome;
        work_init(&outcome, comm);
        launch_locked(set, &outcome);
        status = work_block_locked(&outcome, update_function);
    }
    context_unlock(comm->context);
    return status;
}

void update_defer_clipping(ddp_buckets *set, tensor_pass pass) {
    gradient_treatment *pending = &set->update.treatment;
    ddp_statistics *statistics = &set->step.statistics;
    set->update.clipping_hash = hash_bytes(hash_number(set->update.clipping_hash, pass.op),
                                           &pass.operand, sizeof pass.operand);
    float_mode callers = float_mode_set_default();
    if (pass.op == TRANSFORM_SCALE) {
        pending->factor *= pass.operand;
        if (isfinite(pending->limit)) pending->limit *= pass.operand;
        statistics->sum_of_squares *= pass.operand * pass.operand;
        statistics->max_abs *= pass.operand;
    } else if (pass.operand < statistics->max_abs) {
        pending->limit = statistics->max_abs = pass.operand;
        statistics->sum_of_squares = NAN;
    }
    float_mode_restore(callers);
    if (set->strategy->note_clipping) set->strategy->note_clipping(set);
}

static bool is_all_zero(const char *data, size_t bytes) {
    return bytes == 0 || (data[0] == 0 && memcmp(data, data + 1, bytes - 1) == 0);
}

ddp_status update_load_state(ddp_buckets *set, int32_t index, ddp_optimizer_state state) {
    gradient *tensor = &set->tensors[index];
    size_t bytes = tensor->count * dtype_size(state_dtype(tensor->dtype));
    /* What was gathered before any update is no momentum yet, and so is not to be dampened. */
    if (state.updates == 0 && state.first_moment && is_all_zero(state.first_moment, bytes))
        state.first_moment = NULL;
    ddp_status status = set->strategy->load_state(set, index, &state);
    if (status != DDP_OK) return status;
    tensor->moments = MOMENTS_UNCLAIMED;
    if (state.master) {
        kernels_convert(set->kernels, state_dtype(tensor->dtype), state.master, tensor->dtype,
                        parameter_data(set, tensor), tensor->count, 1);
    }
    return DDP_OK;
}

/* Of the groups, who is in them, and the clipping. */
static uint64_t hash_settings(const ddp_buckets *set) {
    const update *self = &set->update;
    uint64_t hash =
        hash_bytes(self->clipping_hash, self->groups, self->group_count * sizeof *self->groups);
    for (int32_t i = 0; i < set->tensor_count; i++)
        hash = hash_bytes(hash, &set->tensors[i].group, sizeof set->tensors[i].group);
    return hash;
}

static void compare_hashes(ddp_work *agreement) {
    ddp_buckets *set = agreement->owner;
    const uint64_t *all = set->update.all_hashes;
    ddp_comm *comm = set->comm;
    int odd = 1;
    while (odd < comm->size && all[odd] == all[0]) odd++;
    if (odd == comm->size) return;
    int usual = 0;
    /* If only rank 0 has loaded a checkpoint, that is the one to name. */
    if (odd == 1 && comm->size > 2 && all[2] == all[1]) odd = 0, usual = 1;
    failure cause;
    context_lock(comm->context);
    failure_begin(&cause, DDP_ERROR_MISMATCH, odd, &agreement->submitted.call,
                  comm->order.completed + 1);
    failure_append_rank(&cause, &comm->team, odd);
    failure_append(&cause, " and ");
    failure_append_rank(&cause, &comm->team, usual);
    failure_append(&cause, " differ in the optimizer's settings, its groups or the clipping. Give "
                           "all ranks the same, the learning rate included.");
    queue_fail_all_locked(comm, &cause);
    context_unlock(comm->context);
}

ddp_work *update_prepare_agreement_locked(ddp_buckets *set) {
    update *self = &set->update;
    self->own_hash = hash_settings(set);
    step_prepare_locked(set, &self->agreement, "update", gather_of(sizeof self->own_hash),
                        &self->own_hash, self->all_hashes);
    self->agreement.on_success = compare_hashes;
    return &self->agreement;
}
