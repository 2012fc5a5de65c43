/* The handlers of the optimizers whose state the library keeps. _held.py calls them.
 *
 * JAX's values are pure, and that state is not. So each version of it has a ticket, which JAX
 * carries in its place, and only the latest is honoured. */
#include <stdlib.h>

#include "step.h"

/* These three structs are as _held.py writes them. */

typedef struct {
    uint32_t ticket, has_edited_parameters;
} claim;

typedef struct {
    double kind, learning_rate, weight_decay, momentum, nesterov, beta1, beta2, epsilon;
} group_settings;

/* Which of a leaf's three arrays of state are not empty. */
typedef struct {
    int64_t master, first_moment, second_moment;
} kept_arrays;

static ddp_status check_device(call *self) {
    if (self->options.device_type == DDP_DEVICE_HOST) return DDP_OK;
    call_refuse(self, call_fail(self, DDP_ERROR_UNSUPPORTED,
                                "libddp's built-in optimizers run only on the CPU. On a GPU, use "
                                "the strategy \"allreduce\", or \"sharded\" with Optax's."));
    return DDP_ERROR_UNSUPPORTED;
}

static ddp_status issue_ticket(call *self, gradient_set *set, size_t result) {
    if (++self->team->last_ticket == 0) self->team->last_ticket = 1;
    set->ticket = self->team->last_ticket;
    return call_write(self, result, &set->ticket, sizeof set->ticket);
}

/* The set whose present state the claim in this operand names. */
static ddp_status find_set(call *self, size_t operand, gradient_set **set) {
    ddp_status status = check_device(self);
    if (status != DDP_OK) return status;
    const claim *given = call_operand(self, operand);
    const set_kind *kind = call_struct(self, "set", XLA_INT64, sizeof *kind);
    *set = kind ? self->team->sets : NULL;
    while (*set && (*set)->kind.owner != kind->owner) *set = (*set)->next;
    const char *problem = NULL;
    if (!*set || (*set)->ticket != given->ticket) {
        problem = "This optimizer state is not the latest. libddp keeps a built-in optimizer's "
                  "moments itself, so pass the state that the last update, init or load_state "
                  "gave, and make an optimizer for each model. To go back to a state, keep what "
                  "gather_state gives.";
    } else if (given->has_edited_parameters) {
        problem = "The parameters are not what the last updates made of them, and the servers have "
                  "their own copy. Apply each update unchanged, and after any other change call "
                  "state = optimizer.load_state(optimizer.gather_state(state, params), params) on "
                  "all ranks.";
    }
    if (!problem) return DDP_OK;
    call_refuse(self, call_fail(self, DDP_ERROR_STATE, "%s", problem));
    return DDP_ERROR_STATE;
}

static void forget_owners(team *ranks, const int64_t *owners, size_t count) {
    for (size_t i = 0; i < count; i++) {
        gradient_set **link = &ranks->sets;
        while (*link && (*link)->kind.owner != owners[i]) link = &(*link)->next;
        gradient_set *found = *link;
        if (!found) continue;
        *link = found->next;
        found->next = NULL;
        gradient_sets_destroy(found);
    }
}

static ddp_optimizer_state state_in(const call *self, void *(*buffer)(const call *, size_t),
                                    size_t first, const kept_arrays *kept) {
    return (ddp_optimizer_state){
        .struct_size = sizeof(ddp_optimizer_state),
        .master = kept->master ? buffer(self, first) : NULL,
        .first_moment = kept->first_moment ? buffer(self, first + 1) : NULL,
        .second_moment = kept->second_moment ? buffer(self, first + 2) : NULL};
}

/* Operands: the parameters, three arrays for each, and the number of updates. Result: the ticket.
 */
static ddp_status load(call *self) {
    size_t count = self->leaf_count;
    const kept_arrays *kept = call_struct(self, "kept", XLA_INT64, count * sizeof *kept);
    if (!kept) return call_refuse(self, call_fail_malformed(self));
    size_t gone_count = 0;
    const int64_t *gone = call_table(self, "gone", XLA_INT64, sizeof *gone, &gone_count);
    forget_owners(self->team, gone, gone_count);
    gradient_set *set = NULL;
    ddp_status status = check_device(self);
    if (status == DDP_OK) status = gradient_set_for(self, &set);
    if (status != DDP_OK) return status;
    set->ticket = 0;
    status = call_refuse(self, gradient_set_copy_in(set, self, 0, set->parameters));
    for (size_t i = 0; status == DDP_OK && i < count; i++) {
        ddp_optimizer_state state = state_in(self, call_operand, count + (3 * i), &kept[i]);
        state.updates = *(const int32_t *)call_operand(self, 4 * count);
        status = lib.ddp_buckets_load_state(set->buckets, (int32_t)i, &state);
    }
    return status == DDP_OK ? issue_ticket(self, set, 0) : status;
}

/* Operand: the claim. Results: three arrays for each leaf, and the number of updates. */
static ddp_status gather(call *self) {
    size_t count = self->leaf_count;
    const kept_arrays *kept = call_struct(self, "kept", XLA_INT64, count * sizeof *kept);
    if (!kept) return call_refuse(self, call_fail_malformed(self));
    gradient_set *set = NULL;
    ddp_status status = find_set(self, 0, &set);
    if (status != DDP_OK) return status;
    int32_t *updates = call_result(self, 3 * count);
    *updates = 0;
    for (size_t i = 0; status == DDP_OK && i < count; i++) {
        ddp_optimizer_state state = state_in(self, call_result, 3 * i, &kept[i]);
        status = lib.ddp_buckets_gather_state(set->buckets, (int32_t)i, &state);
        if (state.updates > *updates)
            *updates = state.updates < INT32_MAX ? (int32_t)state.updates : INT32_MAX;
    }
    return status;
}

static ddp_optimizer as_optimizer(const group_settings *given, float schedule) {
    ddp_optimizer made = {.struct_size = sizeof made,
                          .kind = (ddp_optimizer_kind)given->kind,
                          .nesterov = given->nesterov != 0,
                          .learning_rate = given->learning_rate * schedule,
                          .weight_decay = given->weight_decay,
                          .momentum = given->momentum};
    if (made.kind == DDP_SGD) return made;
    made.set = DDP_OPTIMIZER_SET_BETA1 | DDP_OPTIMIZER_SET_BETA2 | DDP_OPTIMIZER_SET_EPSILON;
    made.beta1 = given->beta1;
    made.beta2 = given->beta2;
    made.epsilon = given->epsilon;
    return made;
}

static ddp_status update(call *self, const gradient_set *set, const float *schedules) {
    size_t count = 0;
    const group_settings *given = call_table(self, "groups", XLA_FLOAT64, sizeof *given, &count);
    const int64_t *chosen = call_struct(self, "group_of", XLA_INT64, set->count * sizeof *chosen);
    if (count == 0 || !chosen) return call_refuse(self, call_fail_malformed(self));
    ddp_optimizer *groups = calloc(count, sizeof *groups);
    int32_t *group_of = calloc(set->count + 1, sizeof *group_of);
    ddp_status status = DDP_OK;
    if (groups && group_of) {
        for (size_t i = 0; i < count; i++) groups[i] = as_optimizer(&given[i], schedules[i]);
        for (size_t i = 0; i < set->count; i++) group_of[i] = (int32_t)chosen[i];
        status = lib.ddp_buckets_update(set->buckets, groups, count, group_of, NULL);
    } else {
        status = call_refuse(self, call_fail_no_memory(self));
    }
    free(groups);
    free(group_of);
    return status;
}

/* So that JAX's parameters count, and not the library's copy of them. */
static ddp_status refresh_shards(call *self, gradient_set *set, size_t first) {
    for (size_t i = 0; i < set->count; i++) {
        ddp_tensor *part = &set->in_xla[i];
        *part = set->parameter_shards[i];
        size_t skipped = set->shard_offsets[i] * lib.ddp_dtype_size(part->dtype);
        part->data = part->count ? (char *)call_operand(self, first + i) + skipped : NULL;
    }
    return lib.ddp_tensors_copy(set->in_xla, set->parameter_shards, set->count, 1, NULL, NULL);
}

/* Operands: the gradients, the terms, the claim, each group's schedule and the parameters.
 * Results: the new parameters unless the step is skipped, the report and the ticket. */
static ddp_status train(call *self) {
    size_t count = self->leaf_count;
    gradient_set *set = NULL;
    ddp_status status = find_set(self, count + 1, &set);
    if (status != DDP_OK) return status;
    if (gradient_set_is_sharded(set))
        status = call_refuse(self, refresh_shards(self, set, count + 3));
    bool applies = false;
    if (status == DDP_OK) status = step_reduce(self, set, &applies);
    if (status != DDP_OK) return status;
    if (!applies) return call_write(self, count + 1, &set->ticket, sizeof set->ticket);
    status = update(self, set, call_operand(self, count + 2));
    if (status == DDP_OK) status = gradient_set_copy_out(set, self, set->parameters);
    return status == DDP_OK ? issue_ticket(self, set, count + 1) : status;
}

/* Operand: the claim. Results: the servers' parameters. */
static ddp_status settle(call *self) {
    gradient_set *set = NULL;
    ddp_status status = find_set(self, 0, &set);
    if (status == DDP_OK) status = lib.ddp_buckets_settle(set->buckets);
    return status == DDP_OK ? gradient_set_copy_out(set, self, set->parameters) : status;
}

/* Operand: the claim. Result: a place for each rank, with the lost ones first and then -1. */
static ddp_status list_lost_workers(call *self) {
    gradient_set *set = NULL;
    ddp_status status = find_set(self, 0, &set);
    if (status != DDP_OK) return status;
    int32_t *ranks = call_result(self, 0);
    size_t size = (size_t)lib.ddp_comm_size(self->team->comm);
    for (size_t i = 0; i < size; i++) ranks[i] = -1;
    size_t count = 0;
    return lib.ddp_buckets_lost_workers(set->buckets, ranks, size, &count);
}

CALL_HANDLERS(ddp_jax_settle_cpu, ddp_jax_settle_cuda, settle)
CALL_HANDLERS(ddp_jax_lost_workers_cpu, ddp_jax_lost_workers_cuda, list_lost_workers)
CALL_HANDLERS(ddp_jax_load_state_cpu, ddp_jax_load_state_cuda, load)
CALL_HANDLERS(ddp_jax_gather_state_cpu, ddp_jax_gather_state_cuda, gather)
CALL_HANDLERS(ddp_jax_train_cpu, ddp_jax_train_cuda, train)
