/* Exported functions of bucket sets that hold parameters. */
#include "train/update.h"

#include <math.h>

#include "api/set_checks.h"
#include "base/limits.h"
#include "comm/comm.h"
#include "train/piece.h"

static ddp_status check_holds_parameters(const ddp_buckets *set, const char *function) {
    ddp_status status = check_committed(set, function);
    if (status != DDP_OK || set->strategy->holds_parameters) return status;
    return status_fail(DDP_ERROR_STATE,
                       "%s: a set with the %s strategy holds no parameters. Create it with a "
                       "strategy such as DDP_STRATEGY_SHARDED.",
                       function, set->strategy->name);
}

static ddp_status check_tensor(const ddp_buckets *set, int32_t index, const char *function) {
    ddp_status status = check_holds_parameters(set, function);
    return status == DDP_OK ? check_index(index, set->tensor_count, function, "tensors") : status;
}

/* A collective call that fails its checks still takes its place in the order. */
static ddp_status refuse(ddp_buckets *set, ddp_status status) {
    if (set && status != DDP_ERROR_FORKED) buckets_refuse(set);
    return status;
}

ddp_status ddp_buckets_parameter(const ddp_buckets *buckets, int32_t index, ddp_region *region) {
    ddp_status status = check_tensor(buckets, index, __func__);
    if (status != DDP_OK) return status;
    const gradient *tensor = &buckets->tensors[index];
    const ddp_region ours = tensor_region(tensor, parameter_data(buckets, tensor));
    return write_struct(region, &ours, sizeof ours, __func__, "region");
}

static void fill_in_defaults(ddp_optimizer *group) {
    if (group->beta1 == 0 && !(group->set & DDP_OPTIMIZER_SET_BETA1)) group->beta1 = 0.9;
    if (group->beta2 == 0 && !(group->set & DDP_OPTIMIZER_SET_BETA2)) group->beta2 = 0.999;
    if (group->epsilon == 0 && !(group->set & DDP_OPTIMIZER_SET_EPSILON)) group->epsilon = 1e-8;
    /* The ranks compare the bytes. */
    group->struct_size = sizeof *group;
    group->set = 0;
}

static const char *find_problem(const ddp_optimizer *group) {
    if (group->kind < DDP_SGD || group->kind > DDP_ADAMW)
        return "kind must be DDP_SGD, DDP_ADAM or DDP_ADAMW.";
    if (group->nesterov != 0 && group->nesterov != 1) return "nesterov must be 0 or 1.";
    if (group->kind != DDP_SGD &&
        (group->momentum != 0 || group->dampening != 0 || group->nesterov))
        return "momentum, dampening and nesterov are SGD's. Adam takes beta1.";
    if (group->kind == DDP_SGD && (group->beta1 != 0 || group->beta2 != 0 || group->epsilon != 0))
        return "beta1, beta2 and epsilon are Adam's. SGD takes momentum.";
    if (group->nesterov && (group->momentum == 0 || group->dampening != 0))
        return "nesterov needs a momentum above 0, and no dampening.";
    return NULL;
}

static ddp_status read_group(ddp_optimizer *ours, const void *theirs, size_t index,
                             const char *function) {
    const uint64_t known_bits =
        DDP_OPTIMIZER_SET_BETA1 | DDP_OPTIMIZER_SET_BETA2 | DDP_OPTIMIZER_SET_EPSILON;
    ddp_status status = read_struct(ours, sizeof *ours, theirs, function, "groups");
    if (status == DDP_OK)
        status = check_known_bits(ours->set, known_bits, function, "a group's set");
    if (status != DDP_OK) return status;
    const struct {
        const char *name;
        double value, bound;
    } numbers[] = {{"learning_rate", ours->learning_rate, INFINITY},
                   {"weight_decay", ours->weight_decay, INFINITY},
                   {"momentum", ours->momentum, INFINITY},
                   {"dampening", ours->dampening, INFINITY},
                   {"beta1", ours->beta1, 1},
                   {"beta2", ours->beta2, 1},
                   {"epsilon", ours->epsilon, INFINITY}};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        if (numbers[i].value >= 0 && numbers[i].value < numbers[i].bound) continue;
        return status_fail(
            DDP_ERROR_ARGUMENT, "%s: group %zu: %s is %g. It must be 0 or more, and %s.", function,
            index, numbers[i].name, numbers[i].value, numbers[i].bound == 1 ? "under 1" : "finite");
    }
    const char *problem = find_problem(ours);
    if (problem)
        return status_fail(DDP_ERROR_ARGUMENT, "%s: group %zu: %s", function, index, problem);
    fill_in_defaults(ours);
    return DDP_OK;
}

static ddp_status read_groups(ddp_buckets *set, const ddp_optimizer *groups, size_t count,
                              const char *function) {
    if (count > LIMIT_TENSORS) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: group_count is %zu, but an update takes at most %d groups.",
                           function, count, LIMIT_TENSORS);
    }
    ddp_status status = count > 0 ? check_not_null(groups, function, "groups") : DDP_OK;
    if (status == DDP_OK) status = update_reserve_groups(set, count);
    for (size_t i = 0; status == DDP_OK && i < count; i++) {
        const char *each = (const char *)groups + i * groups->struct_size;
        status = read_group(&set->update.groups[i], each, i, function);
    }
    return status;
}

ddp_status ddp_buckets_update(ddp_buckets *buckets, const ddp_optimizer *groups, size_t group_count,
                              const int32_t *group_of, ddp_work **work) {
    if (work) *work = NULL;
    ddp_status status = check_holds_parameters(buckets, __func__);
    if (status == DDP_OK) status = step_require(buckets, NEEDS_UNSPENT_RESULT, __func__);
    if (status == DDP_OK) status = read_groups(buckets, groups, group_count, __func__);
    return status == DDP_OK ? update_apply(buckets, group_of, work) : refuse(buckets, status);
}

ddp_status ddp_buckets_shard(ddp_buckets *buckets, int32_t index, ddp_shard *shard) {
    ddp_status status = check_tensor(buckets, index, __func__);
    if (status != DDP_OK) return status;
    if (!buckets->strategy->shard) {
        return status_fail(DDP_ERROR_STATE,
                           "%s: the servers have the shards. Use a built-in optimizer, or "
                           "DDP_STRATEGY_SHARDED.",
                           __func__);
    }
    const ddp_shard ours = buckets->strategy->shard(buckets, index);
    return write_struct(shard, &ours, sizeof ours, __func__, "shard");
}

static ddp_status read_state(ddp_buckets *set, int32_t index, ddp_optimizer_state *ours,
                             const ddp_optimizer_state *theirs, const char *function) {
    ddp_status status = check_tensor(set, index, function);
    if (status == DDP_OK) status = check_not_null(theirs, function, "state");
    if (status == DDP_OK) status = read_struct(ours, sizeof *ours, theirs, function, "state");
    if (status == DDP_OK) status = step_require(set, NEEDS_NO_STEP, function);
    if (status != DDP_OK) return status;
    if (set->device) {
        return status_fail(DDP_ERROR_UNSUPPORTED,
                           "%s: a set on a device has no built-in optimizer, and so no state. Move "
                           "your own optimizer's with ddp_allgatherv.",
                           function);
    }
    size_t element = dtype_size(state_dtype(set->tensors[index].dtype));
    for (piece_array which = 0; which < PIECE_ARRAYS; which++) {
        if ((uintptr_t)state_array(ours, which) % element == 0) continue;
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: an array is not aligned to its %zu-byte values.", function,
                           element);
    }
    return DDP_OK;
}

ddp_status ddp_buckets_gather_state(ddp_buckets *buckets, int32_t index,
                                    ddp_optimizer_state *state) {
    ddp_optimizer_state ours;
    ddp_status status = read_state(buckets, index, &ours, state, __func__);
    if (status != DDP_OK) return refuse(buckets, status);
    status = buckets->strategy->gather_state(buckets, index, &ours);
    return status == DDP_OK ? write_struct(state, &ours, sizeof ours, __func__, "state") : status;
}

ddp_status ddp_buckets_load_state(ddp_buckets *buckets, int32_t index,
                                  const ddp_optimizer_state *state) {
    ddp_optimizer_state ours;
    ddp_status status = read_state(buckets, index, &ours, state, __func__);
    if (status == DDP_OK && (ours.updates < 0 || ours.updates > INT64_MAX / 2)) {
        status =
            status_fail(DDP_ERROR_ARGUMENT, "%s: updates is %lld, which is no count of updates.",
                        __func__, (long long)ours.updates);
    }
    return status == DDP_OK ? update_load_state(buckets, index, ours) : refuse(buckets, status);
}

size_t ddp_buckets_state_bytes(const ddp_buckets *buckets) {
    if (!buckets || !buckets->is_committed || !buckets->strategy->holds_parameters) return 0;
    return buckets->strategy->state_bytes(buckets);
}
