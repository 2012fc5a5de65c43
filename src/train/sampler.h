/* The order of an epoch's samples, and each rank's share of a step. */
#ifndef DDP_TRAIN_SAMPLER_H
#define DDP_TRAIN_SAMPLER_H

#include "ddp_abi.h"

/* Both take a sampler that has been checked, and has its defaults filled in. */
uint64_t sampler_steps(const ddp_sampler *sampler);
size_t sampler_batch(const ddp_sampler *sampler, uint64_t step, int32_t rank, uint64_t *indices);

#endif
