/* Hashes parameters that lie on a device. */
#ifndef DDP_TRAIN_DEVICE_SAMPLES_H
#define DDP_TRAIN_DEVICE_SAMPLES_H

#include "train/drift.h"

/* A step's sample is compared so many steps later, when its copy has surely reached the host. */
enum { SAMPLE_DELAY = 4 };

/* Pinned, and zeroed at first. */
typedef struct sample_slot {
    gpu_mark mark;
    uint32_t number;
    uint64_t step;
    size_t bytes;
    char data[DRIFT_SAMPLE_BYTES];
} sample_slot;

/* With the device entered: gives the hash of the sample from SAMPLE_DELAY steps before, or 0, and
 * asks for that of this step. */
ddp_status samples_exchange(const ddp_buckets *set, gpu *device, sample_slot *slots,
                            uint64_t step_number, gpu_stream stream, uint64_t *hash);

/* As hash_block. Waits for the whole device. */
ddp_status samples_hash_whole(const void *data, size_t bytes, const char *function, uint64_t *hash);

#endif
