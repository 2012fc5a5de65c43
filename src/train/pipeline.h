/* A pipeline's order of work, and its splits of a batch and of a model. The arguments are valid. */
#ifndef DDP_TRAIN_PIPELINE_H
#define DDP_TRAIN_PIPELINE_H

#include "ddp_abi.h"

typedef struct pipeline_stage {
    ddp_schedule schedule;
    int32_t stages, stage, micro_batches;
} pipeline_stage;

typedef void (*pipeline_action_fn)(void *user, ddp_action_kind kind, int32_t micro_batch);

size_t pipeline_count_actions(const pipeline_stage *self);
void pipeline_list_actions(const pipeline_stage *self, pipeline_action_fn take, void *user);

/* Returns the number of micro-batches. */
int32_t pipeline_split_batch(size_t samples, int32_t most, size_t *bounds);

ddp_status pipeline_split_layers(const double *costs, size_t layers, size_t stages, size_t *bounds);

#endif
