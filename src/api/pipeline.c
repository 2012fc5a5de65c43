/* Exported functions of pipelines. */
#include "train/pipeline.h"

#include <float.h>
#include <string.h>

#include "api/checks.h"

static ddp_status check_at_least(int32_t value, int32_t least, const char *function,
                                 const char *argument) {
    if (value >= least) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT, "%s: the number of %s is %d. Give %d or more.", function,
                       argument, value, least);
}

static ddp_status check_stage(const pipeline_stage *asked, const char *function) {
    if (asked->schedule < DDP_SCHEDULE_1F1B || asked->schedule > DDP_SCHEDULE_FORWARD) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: the schedule is %d. Give a DDP_SCHEDULE_* constant.", function,
                           asked->schedule);
    }
    ddp_status status = check_at_least(asked->stages, 1, function, "stages");
    if (status != DDP_OK) return status;
    if (asked->stage < 0 || asked->stage >= asked->stages) {
        return status_fail(DDP_ERROR_ARGUMENT, "%s: the stage is %d. Give one from 0 to %d.",
                           function, asked->stage, asked->stages - 1);
    }
    return check_at_least(asked->micro_batches, 0, function, "micro-batches");
}

typedef struct action_writer {
    char *next;
    size_t struct_size;
} action_writer;

static void write_action(void *user, ddp_action_kind kind, int32_t micro_batch) {
    action_writer *self = user;
    const ddp_action ours = {sizeof ours, kind, micro_batch};
    memcpy(self->next, &self->struct_size, sizeof self->struct_size);
    write_struct(self->next, &ours, sizeof ours, "ddp_pipeline_schedule", "actions");
    self->next += self->struct_size;
}

ddp_status ddp_pipeline_schedule(ddp_schedule schedule, int32_t stages, int32_t stage,
                                 int32_t micro_batches, ddp_action *actions, size_t capacity,
                                 size_t *count) {
    const pipeline_stage asked = {schedule, stages, stage, micro_batches};
    ddp_status status = check_stage(&asked, __func__);
    if (status == DDP_OK) status = check_not_null(count, __func__, "count");
    if (status != DDP_OK) return status;
    *count = pipeline_count_actions(&asked);
    if (capacity == 0) return DDP_OK;
    if (capacity < *count) {
        return status_fail(DDP_ERROR_ARGUMENT, "%s: capacity is %zu. Give room for %zu actions.",
                           __func__, capacity, *count);
    }
    status = check_not_null(actions, __func__, "actions");
    if (status == DDP_OK) status = check_struct_size(actions, __func__, "actions");
    if (status != DDP_OK) return status;
    action_writer writer = {(char *)actions, actions->struct_size};
    pipeline_list_actions(&asked, write_action, &writer);
    return DDP_OK;
}

ddp_status ddp_pipeline_split_batch(size_t samples, int32_t most, size_t *bounds, int32_t *count) {
    ddp_status status = check_at_least(most, 1, __func__, "micro-batches");
    if (status == DDP_OK) status = check_not_null(bounds, __func__, "bounds");
    if (status == DDP_OK) status = check_not_null(count, __func__, "count");
    if (status == DDP_OK) *count = pipeline_split_batch(samples, most, bounds);
    return status;
}

static ddp_status check_costs(const double *costs, size_t layers, const char *function) {
    double total = 0;
    for (size_t i = 0; i < layers; i++) {
        total += costs[i];
        if (costs[i] >= 0 && total <= DBL_MAX / 2) continue;
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: layer %zu costs %g. Give costs of 0 or more with a finite sum.",
                           function, i, costs[i]);
    }
    return DDP_OK;
}

ddp_status ddp_pipeline_split_layers(const double *costs, size_t layers, int32_t stages,
                                     size_t *bounds) {
    ddp_status status = check_at_least(stages, 1, __func__, "stages");
    if (status == DDP_OK && (size_t)stages > layers) {
        status = status_fail(DDP_ERROR_ARGUMENT,
                             "%s: there are %d stages but only %zu layers. Use fewer stages, or "
                             "cut the model into more layers.",
                             __func__, stages, layers);
    }
    if (status == DDP_OK) status = check_not_null(costs, __func__, "costs");
    if (status == DDP_OK) status = check_not_null(bounds, __func__, "bounds");
    if (status == DDP_OK) status = check_costs(costs, layers, __func__);
    return status == DDP_OK ? pipeline_split_layers(costs, layers, (size_t)stages, bounds) : status;
}
