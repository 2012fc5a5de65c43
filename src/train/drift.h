/* Finds parameters that differ between the ranks, by comparing hashes. */
#ifndef DDP_TRAIN_DRIFT_H
#define DDP_TRAIN_DRIFT_H

#include "base/hash.h"
#include "train/buckets.h"

/* The tensor whose parameter the step samples, or -1. Steps count from 1. */
int32_t drift_tensor_of_step(const ddp_buckets *set, uint64_t step_number);

/* About a microsecond's work. */
#define DRIFT_SAMPLE_BYTES (8 * KIB)

/* Where that step's sample lies. Gives its size, which is 0 if this rank has none. */
size_t drift_locate_sample(const ddp_buckets *set, uint64_t step_number, const void **start);

static inline uint64_t drift_hash(const void *sample, size_t bytes) {
    return bytes ? hash_block(sample, bytes) | 1 : 0;
}

/* The hash of that step's sample, or 0 if this rank has none. */
uint64_t drift_sample(const ddp_buckets *set, uint64_t step_number);

/* After the exchange of a step's terms: poisons the communicator if the samples differ. */
void drift_compare_samples(ddp_buckets *set, const ddp_work *share_terms);

/* Collective, as ddp_check_replicas. The tensors are checked, and their names are not null. */
ddp_status drift_check_all(ddp_comm *comm, const ddp_tensor *tensors, size_t count);

#endif
