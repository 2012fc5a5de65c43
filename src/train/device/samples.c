#include "train/device/samples.h"

#include <errno.h>
#include <stdlib.h>

ddp_status samples_exchange(const ddp_buckets *set, gpu *device, sample_slot *slots,
                            uint64_t step_number, gpu_stream stream, uint64_t *hash) {
    sample_slot *slot = &slots[step_number % SAMPLE_DELAY];
    *hash = 0;
    if (!gpu_mark_is_passed(&slot->mark, slot->number)) return DDP_OK;
    if (slot->step + SAMPLE_DELAY == step_number) *hash = drift_hash(slot->data, slot->bytes);

    const void *start = NULL;
    size_t bytes = drift_locate_sample(set, step_number, &start);
    if (bytes == 0) return DDP_OK;
    ddp_status status = gpu_copy(device, slot->data, start, bytes, stream);
    if (status == DDP_OK) status = gpu_mark_set(device, &slot->mark, ++slot->number, stream);
    slot->step = step_number;
    slot->bytes = bytes;
    return status;
}

ddp_status samples_hash_whole(const void *data, size_t bytes, const char *function,
                              uint64_t *hash) {
    gpu *device = NULL;
    ddp_status status = gpu_open_owner(data, function, &device);
    if (status == DDP_OK) status = gpu_enter(device);
    if (status != DDP_OK) return status;
    void *copy = malloc(bytes);
    status = copy ? gpu_synchronize(device) : status_fail_errno(ENOMEM, "Cannot copy a tensor");
    if (status == DDP_OK) status = gpu_copy(device, copy, data, bytes, NULL);
    if (status == DDP_OK) status = gpu_stream_synchronize(device, NULL);
    if (status == DDP_OK) *hash = hash_block(copy, bytes);
    free(copy);
    gpu_leave(device);
    return status;
}
