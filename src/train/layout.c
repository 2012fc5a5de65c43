/* Which tensor lies where. A backward pass meets the tensors roughly from last to first, so buckets
 * are filled in that order, with one open bucket for each dtype. */
#include <errno.h>
#include <stdlib.h>

#include "base/dtype.h"
#include "train/buckets.h"

enum { FLOAT_DTYPES = DDP_BFLOAT16 + 1 };

typedef struct {
    int32_t index; /* -1 if there is none */
    size_t bytes;
} open_bucket;

/* Sets each tensor's bucket, and its offset within that bucket. */
static ddp_status assign_tensors(ddp_buckets *set) {
    open_bucket open[FLOAT_DTYPES];
    for (int dtype = 0; dtype < FLOAT_DTYPES; dtype++) open[dtype] = (open_bucket){-1, 0};
    size_t total = 0;
    set->bucket_count = 0;
    for (int32_t i = set->tensor_count - 1; i >= 0; i--) {
        gradient *tensor = &set->tensors[i];
        size_t bytes = size_round_up(tensor->count * dtype_size(tensor->dtype), CACHE_LINE);
        if (__builtin_add_overflow(total, bytes, &total) || total > PTRDIFF_MAX) {
            return status_fail(DDP_ERROR_ARGUMENT, "ddp_buckets_commit: the tensors' counts add up "
                                                   "to more than can be addressed.");
        }
        open_bucket *current = &open[tensor->dtype];
        bool overflows = current->bytes > 0 && current->bytes + bytes > set->options.bucket_bytes;
        if (current->index < 0 || (overflows && bytes > 0)) {
            *current = (open_bucket){set->bucket_count++, 0};
        }
        tensor->bucket = current->index;
        tensor->offset = current->bytes;
        current->bytes += bytes;
    }
    return DDP_OK;
}

ddp_status layout_plan(ddp_buckets *set, size_t *total_bytes) {
    ddp_status status = assign_tensors(set);
    if (status != DDP_OK) return status;
    set->buckets = calloc((size_t)set->bucket_count + 1, sizeof *set->buckets);
    if (!set->buckets) return status_fail_errno(ENOMEM, "Cannot plan the buckets");

    for (int32_t i = set->tensor_count - 1; i >= 0; i--) {
        gradient *tensor = &set->tensors[i];
        bucket *home = &set->buckets[tensor->bucket];
        tensor->next_in_bucket = home->tensor_count++ ? home->first_tensor : -1;
        home->first_tensor = i;
        home->set = set;
        home->dtype = tensor->dtype;
        home->bytes =
            size_round_up(tensor->offset + tensor->count * dtype_size(tensor->dtype), CACHE_LINE);
    }
    *total_bytes = 0;
    for (int32_t i = 0; i < set->bucket_count; i++) {
        set->buckets[i].offset = *total_bytes;
        *total_bytes += set->buckets[i].bytes;
    }
    for (int32_t i = 0; i < set->tensor_count; i++) {
        set->tensors[i].offset += set->buckets[set->tensors[i].bucket].offset;
    }
    return DDP_OK;
}
