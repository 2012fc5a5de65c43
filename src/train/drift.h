/* Finds parameters that differ between the ranks, by comparing hashes. */
#ifndef DDP_TRAIN_DRIFT_H
#define DDP_TRAIN_DRIFT_H

#include "train/buckets.h"

/* The tensor whose parameter the step samples, or -1. Steps count from 1. */
int32_t drift_tensor_of_step(const ddp_buckets *set, uint64_t step_number);

/* The hash of that step's sample, or 0 if this rank has none. */
uint64_t drift_sample(const ddp_buckets *set, uint64_t step_number);

/* After the exchange of a step's terms: poisons the communicator if the samples differ. */
void drift_compare_samples(ddp_buckets *set, const ddp_work *share_terms);

/* Collective, as ddp_check_replicas. The tensors are checked, and their names are not null. */
ddp_status drift_check_all(ddp_comm *comm, const ddp_tensor *tensors, size_t count);

#endif
