/* Who owns what, and the first pass: each rank reduces its slices. */
#include "train/sharded/sharded.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "comm/queue.h"
#include "link/shm/pages.h"

static size_t clamp(size_t value, size_t least, size_t most) {
    return size_min(size_max(value, least), most);
}

span sharded_part(const ddp_buckets *set, const gradient *tensor, int rank) {
    const bucket *home = &set->buckets[tensor->bucket];
    span slice = slices_of(home)[rank];
    size_t start = tensor->offset - home->offset;
    size_t end = start + tensor_bytes(tensor);
    size_t first = clamp(slice.offset, start, end);
    size_t last = clamp(slice.offset + slice.bytes, start, end);
    return (span){first - start, last - first};
}

/* In cache lines. Those that are left over go to the ranks in turn, so that many small buckets add
 * up evenly too. */
static void cut_slices(const ddp_buckets *set, span *slices) {
    size_t size = (size_t)set->comm->size;
    size_t turn = 0;
    for (int32_t i = 0; i < set->bucket_count; i++) {
        size_t lines = set->buckets[i].bytes / CACHE_LINE;
        size_t offset = 0;
        for (size_t rank = 0; rank < size; rank++) {
            bool gets_more = (rank + size - turn) % size < lines % size;
            *slices = (span){offset, (lines / size + gets_more) * CACHE_LINE};
            offset += slices++->bytes;
        }
        turn = (turn + lines) % size;
    }
}

static void give_back(char *start, char *end) {
    uintptr_t page = (uintptr_t)getpagesize();
    start += -(uintptr_t)start % page;
    end -= (uintptr_t)end % page;
    if (start < end) pages_discard(start, (size_t)(end - start));
}

static void give_back_foreign_slices(const bucket *whole) {
    char *start = whole->set->data + whole->offset;
    span own = slices_of(whole)[whole->set->comm->rank];
    give_back(start, start + own.offset);
    give_back(start + own.offset + own.bytes, start + whole->bytes);
}

static bool keeps_only_own_gradients(const ddp_buckets *set) {
    return set->options.strategy == DDP_STRATEGY_SHARDED_GRADIENTS;
}

static ddp_status prepare(ddp_buckets *set) {
    size_t size = (size_t)set->comm->size;
    shards *self = set->strategy_state = calloc(1, sizeof *self);
    if (self) {
        self->slices = calloc((size_t)set->bucket_count * size + 1, sizeof *self->slices);
        self->pieces = calloc((size_t)set->tensor_count + 1, sizeof *self->pieces);
        self->tensor_parts = calloc(size, sizeof *self->tensor_parts);
    }
    if (!self || !self->slices || !self->pieces || !self->tensor_parts)
        return status_fail_errno(ENOMEM, "Cannot plan the shards");
    cut_slices(set, self->slices);
    for (int32_t i = 0; i < set->tensor_count; i++) {
        const gradient *tensor = &set->tensors[i];
        span own = sharded_part(set, tensor, set->comm->rank);
        self->pieces[i] = (optimizer_piece){.dtype = tensor->dtype,
                                            .offset = own.offset / dtype_size(tensor->dtype),
                                            .count = own.bytes / dtype_size(tensor->dtype),
                                            .gradient = tensor_data(set, tensor) + own.offset,
                                            .parameter = parameter_data(set, tensor) + own.offset};
    }
    for (int32_t i = 0; keeps_only_own_gradients(set) && i < set->bucket_count; i++)
        give_back_foreign_slices(&set->buckets[i]);
    return DDP_OK;
}

static void release(ddp_buckets *set) {
    shards *self = shards_of(set);
    if (!self) return;
    for (int32_t i = 0; self->pieces && i < set->tensor_count; i++) piece_free(&self->pieces[i]);
    free(self->slices);
    free(self->pieces);
    free(self->tensor_parts);
    free(self);
}

/* Every rank has made its last read by now. */
static void follow_reduction(ddp_work *reduction) {
    give_back_foreign_slices(bucket_of_reduction(reduction));
}

static void launch_locked(bucket *next) {
    ddp_buckets *set = next->set;
    collective *call = &next->reduction.submitted.call;
    span own = slices_of(next)[set->comm->rank];
    call->signature.kind = COLLECTIVE_REDUCE_SCATTER;
    call->signature.flags |= SIGNATURE_VARIED;
    call->in_blocks = slices_of(next);
    call->out = (char *)call->out + own.offset;
    call->bytes = own.bytes;
    next->reduction.on_success = keeps_only_own_gradients(set) ? follow_reduction : NULL;
    queue_submit_locked(&set->queue, &next->reduction);
}

static ddp_tensor own_gradient(const ddp_buckets *set, int32_t index) {
    const optimizer_piece *own = &shards_of(set)->pieces[index];
    return (ddp_tensor){.count = own->count, .dtype = own->dtype, .data = own->gradient};
}

static int32_t find_not_finite(const ddp_buckets *set) {
    for (int32_t i = 0; i < set->tensor_count; i++) {
        const ddp_tensor own = own_gradient(set, i);
        if (!tensor_is_finite(set->kernels, &own)) return i;
    }
    return -1;
}

static void clip_if_shown(ddp_buckets *set) {
    if (!shards_of(set)->is_shown) return;
    gradient_treatment pending = set->update.treatment;
    set->update.treatment = UNTREATED;
    if (pending.factor == 1 && !isfinite(pending.limit)) return;
    for (int32_t i = 0; i < set->tensor_count; i++) {
        const ddp_tensor own = own_gradient(set, i);
        double limit = pending.limit * step_remaining_scale(set, own.dtype);
        if (pending.factor != 1) {
            tensor_transform(set->kernels, (tensor_pass){TRANSFORM_SCALE, pending.factor}, &own,
                             &own, NULL);
        }
        if (isfinite(limit))
            tensor_transform(set->kernels, (tensor_pass){TRANSFORM_CLAMP, limit}, &own, &own, NULL);
    }
}

static ddp_shard show_shard(ddp_buckets *set, int32_t index) {
    const optimizer_piece *own = &shards_of(set)->pieces[index];
    shards_of(set)->is_shown = true;
    if (!set->update.is_spent) clip_if_shown(set);
    return (ddp_shard){.offset = own->offset,
                       .count = own->count,
                       .gradient = own->gradient,
                       .parameter = own->parameter};
}

const strategy_functions sharded_strategy = {.name = "sharded",
                                             .holds_parameters = true,
                                             .prepare = prepare,
                                             .release = release,
                                             .launch_locked = launch_locked,
                                             .find_not_finite = find_not_finite,
                                             .prepare_update = sharded_prepare_update,
                                             .launch_update_locked = sharded_launch_update_locked,
                                             .update_on_device = sharded_publish_on_device,
                                             .note_clipping = clip_if_shown,
                                             .shard = show_shard,
                                             .gather_state = sharded_gather_state,
                                             .load_state = sharded_load_state,
                                             .state_bytes = sharded_state_bytes};
