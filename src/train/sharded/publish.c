/* The second pass. Bucket by bucket, each rank updates its slice, and pulls the others' while they
 * may still be in a cache. It all runs in the communicator's order, where a rank that skips the
 * update alone is noticed at once. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "comm/comm.h"
#include "comm/device/calls.h"
#include "comm/queue.h"
#include "train/device/set.h"
#include "train/sharded/sharded.h"
#include "train/update.h"

static const char function[] = "ddp_buckets_update";

ddp_status sharded_prepare_update(ddp_buckets *set) {
    if (set->device && set->update.group_count > 0) {
        return status_fail(DDP_ERROR_UNSUPPORTED,
                           "%s: the built-in optimizers run on the host. On a device, update the "
                           "places that ddp_buckets_shard gives, and pass no groups.",
                           function);
    }
    ddp_status status = DDP_OK;
    for (int32_t i = 0; status == DDP_OK && i < set->tensor_count; i++) {
        const ddp_optimizer *group = update_settings_of(set, i);
        if (group) status = piece_reserve(&shards_of(set)->pieces[i], group);
    }
    return status;
}

static bool may_change(const bucket *whole) {
    const ddp_buckets *set = whole->set;
    for (int32_t i = whole->first_tensor; i >= 0; i = set->tensors[i].next_in_bucket) {
        if (update_settings_of(set, i)) return true;
    }
    return set->update.group_count == 0;
}

static void update_own_slice(ddp_work *publication) {
    const bucket *whole = bucket_of_reduction(publication);
    ddp_buckets *set = whole->set;
    gradient_treatment treatment = update_treatment_of(set, whole->dtype);
    for (int32_t i = whole->first_tensor; i >= 0; i = set->tensors[i].next_in_bucket) {
        const ddp_optimizer *group = update_settings_of(set, i);
        if (group) piece_update(&shards_of(set)->pieces[i], set->kernels, group, treatment);
    }
}

static signature publication_of(const bucket *whole) {
    return (signature){.kind = COLLECTIVE_ALLGATHER,
                       .dtype = (uint8_t)whole->dtype,
                       .flags = SIGNATURE_VARIED,
                       .count = bucket_count_of(whole)};
}

static void aim_at_parameters(collective *call, const bucket *whole) {
    char *parameters = whole->set->parameters + whole->offset;
    span own = slices_of(whole)[whole->set->comm->rank];
    call->in = parameters + own.offset;
    call->bytes = own.bytes;
    call->out = parameters;
    call->out_blocks = slices_of(whole);
}

void sharded_launch_update_locked(ddp_buckets *set) {
    queue_submit_locked(&set->comm->order, update_prepare_agreement_locked(set));
    for (int32_t i = 0; i < set->bucket_count; i++) {
        bucket *whole = &set->buckets[i];
        if (!may_change(whole)) continue;
        step_prepare_locked(set, &whole->reduction, "update", publication_of(whole), NULL, NULL);
        aim_at_parameters(&whole->reduction.submitted.call, whole);
        whole->reduction.on_start = update_own_slice;
        queue_submit_locked(&set->comm->order, &whole->reduction);
    }
}

ddp_status sharded_publish_on_device(ddp_buckets *set, ddp_work **handle) {
    size_t count = size_max((size_t)set->bucket_count, 1);
    submission *calls = calloc(count, sizeof *calls);
    if (!calls) {
        ddp_status status = status_fail_errno(ENOMEM, "Cannot publish the parameters");
        comm_refuse(set->comm, status_message());
        return status;
    }
    for (size_t i = 0; i < count; i++) {
        calls[i].device = set->device->gpu;
        calls[i].stream = set->device->stream;
        const bucket *whole = set->bucket_count ? &set->buckets[i] : NULL;
        collective_init(&calls[i].call,
                        whole ? publication_of(whole) : (signature){.kind = COLLECTIVE_BARRIER},
                        NULL, NULL);
        if (whole) aim_at_parameters(&calls[i].call, whole);
        collective_set_purpose(&calls[i].call, "update of step %" PRIu64 " in bucket set %" PRIu64,
                               set->step.number, set->id);
    }
    set->update.is_spent = true;
    ddp_status status = device_run(set->comm, calls, count, true, function, handle);
    free(calls);
    return status;
}
