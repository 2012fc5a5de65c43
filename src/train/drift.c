#include "train/drift.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/text.h"
#include "comm/comm.h"
#include "comm/queue.h"
#include "train/device/samples.h"

enum { NAME_SHOWN = 128 };

static const char remedy[] =
    " Start all ranks from the same state, with the same optimizer and learning rate.";

/* Two ranks whose hashes differ: one of the majority, if there is any, and the first that is not.
 */
typedef struct {
    int usual, odd;
} rift;

static uint64_t hash_at(const uint64_t *first, size_t stride, int rank) {
    return *(const uint64_t *)(const void *)((const char *)first + (size_t)rank * stride);
}

/* Hashes of 0 do not count. `odd` is -1 if the others agree. */
static rift find_rift(const uint64_t *first, size_t stride, int size) {
    rift found = {-1, -1};
    for (int rank = 0, lead = 0; rank < size; rank++) {
        uint64_t hash = hash_at(first, stride, rank);
        if (hash == 0) continue;
        if (lead == 0) found.usual = rank;
        lead += hash == hash_at(first, stride, found.usual) ? 1 : -1;
    }
    for (int rank = size - 1; rank >= 0 && found.usual >= 0; rank--) {
        uint64_t hash = hash_at(first, stride, rank);
        if (hash != 0 && hash != hash_at(first, stride, found.usual)) found.odd = rank;
    }
    return found;
}

static void append_rift(failure *cause, const team *ranks, size_t index, const char *name,
                        rift found) {
    char shown[NAME_SHOWN];
    text_copy_printable(shown, sizeof shown, name);
    failure_append(cause, "tensor %zu (\"%s\") has other values on ", index, shown);
    failure_append_rank(cause, ranks, found.odd);
    failure_append(cause, " than on ");
    failure_append_rank(cause, ranks, found.usual);
    failure_append(cause, ".%s", remedy);
}

/* ---- A sample in each step ---- */

int32_t drift_tensor_of_step(const ddp_buckets *set, uint64_t step_number) {
    if (set->tensor_count == 0 || !set->comm->context->settings.checks_drift ||
        set->comm->size == 1)
        return -1;
    return (int32_t)((step_number - 1) % (uint64_t)set->tensor_count);
}

/* The tensors take turns, and on each turn the next part of the tensor. */
size_t drift_locate_sample(const ddp_buckets *set, uint64_t step_number, const void **start) {
    int32_t index = drift_tensor_of_step(set, step_number);
    if (index < 0 || set->tensors[index].parameter_bytes == 0) return 0;
    const gradient *tensor = &set->tensors[index];
    uint64_t turn = (step_number - 1) / (uint64_t)set->tensor_count;
    size_t parts = size_divide_up(tensor->parameter_bytes, DRIFT_SAMPLE_BYTES);
    size_t offset = turn % parts * DRIFT_SAMPLE_BYTES;
    *start = (const char *)tensor->parameter + offset;
    return size_min(DRIFT_SAMPLE_BYTES, tensor->parameter_bytes - offset);
}

uint64_t drift_sample(const ddp_buckets *set, uint64_t step_number) {
    const void *start = NULL;
    size_t bytes = drift_locate_sample(set, step_number, &start);
    return drift_hash(start, bytes);
}

void drift_compare_samples(ddp_buckets *set, const ddp_work *share_terms) {
    ddp_comm *comm = set->comm;
    const step_terms *terms = set->step.all_terms;
    rift found = find_rift(&terms->sample, sizeof *terms, comm->size);
    if (found.odd < 0 || set->tensor_count == 0) return;
    size_t index = (set->step.sampled_step - 1) % (uint64_t)set->tensor_count;
    failure cause;
    context_lock(comm->context);
    failure_begin(&cause, DDP_ERROR_MISMATCH, found.odd, &share_terms->submitted.call,
                  set->queue.completed + 1);
    failure_append(&cause, "the ranks have drifted apart: the parameter of ");
    append_rift(&cause, &comm->team, index, set->tensors[index].name, found);
    failure_append(&cause, " If they are meant to differ, set LIBDDP_DRIFT_CHECK=off.");
    queue_fail_all_locked(comm, &cause);
    context_unlock(comm->context);
}

/* ---- All of them, on request ---- */

static const char function[] = "ddp_check_replicas";

typedef struct {
    uint64_t hash, count;
} tally;

static ddp_status exchange(ddp_comm *comm, const void *own, void *all, size_t bytes) {
    collective purpose = {.signature.flags = SIGNATURE_CHECKS};
    collective_set_purpose(&purpose, "check of the replicas");
    return comm_exchange(comm, &purpose, own, all, bytes, function);
}

/* Bisects over the hashes of prefixes, so that the exchanges stay small for any model. */
static ddp_status find_first_difference(ddp_comm *comm, const uint64_t *prefixes, size_t count,
                                        rift found, tally *all, size_t *index) {
    size_t same = 0;
    size_t different = count;
    while (different - same > 1) {
        size_t middle = (same + different) / 2;
        const tally own = {prefixes[middle], middle};
        ddp_status status = exchange(comm, &own, all, sizeof own);
        if (status != DDP_OK) return status;
        *(all[found.odd].hash == all[found.usual].hash ? &same : &different) = middle;
    }
    *index = same;
    return DDP_OK;
}

static ddp_status compare(ddp_comm *comm, const ddp_tensor *tensors, size_t count,
                          const uint64_t *prefixes, tally *all) {
    const tally own = {prefixes[count] | 1, count + 1};
    ddp_status status = exchange(comm, &own, all, sizeof own);
    if (status != DDP_OK) return status;
    failure cause;
    failure_begin(&cause, DDP_ERROR_MISMATCH, -1, NULL, 0);
    rift found = find_rift(&all->count, sizeof *all, comm->size);
    if (found.odd >= 0) {
        failure_append_rank(&cause, &comm->team, found.odd);
        failure_append(&cause, " gave %" PRIu64 " tensors, but ", all[found.odd].count - 1);
        failure_append_rank(&cause, &comm->team, found.usual);
        failure_append(&cause, " gave %" PRIu64 ". All ranks must build the same model.",
                       all[found.usual].count - 1);
    } else {
        found = find_rift(&all->hash, sizeof *all, comm->size);
        if (found.odd < 0 || count == 0) return DDP_OK;
        size_t index = 0;
        status = find_first_difference(comm, prefixes, count, found, all, &index);
        if (status != DDP_OK) return status;
        append_rift(&cause, &comm->team, index, tensors[index].name, found);
    }
    return status_fail(DDP_ERROR_MISMATCH, "%s: %s", function, cause.message);
}

static ddp_status hash_prefixes(const ddp_tensor *tensors, size_t count, uint64_t *prefixes) {
    for (size_t i = 0; i < count; i++) {
        size_t bytes = tensors[i].count * dtype_size(tensors[i].dtype);
        uint64_t parts[] = {prefixes[i], 0, (uint64_t)tensors[i].dtype};
        if (tensors[i].device_type == DDP_DEVICE_CUDA && bytes > 0) {
            ddp_status status = samples_hash_whole(tensors[i].data, bytes, function, &parts[1]);
            if (status != DDP_OK) return status;
        } else {
            parts[1] = hash_block(tensors[i].data, bytes);
        }
        prefixes[i + 1] = hash_block(parts, sizeof parts);
    }
    return DDP_OK;
}

ddp_status drift_check_all(ddp_comm *comm, const ddp_tensor *tensors, size_t count) {
    uint64_t *prefixes = calloc(count + 1, sizeof *prefixes);
    tally *all = calloc((size_t)comm->size, sizeof *all);
    ddp_status status = DDP_OK;
    if (prefixes && all) {
        status = hash_prefixes(tensors, count, prefixes);
    } else {
        status = status_fail_errno(ENOMEM, "Cannot compare the ranks' tensors");
    }
    if (status == DDP_OK) {
        status = compare(comm, tensors, count, prefixes, all);
    } else {
        comm_refuse(comm, status_message());
    }
    free(all);
    free(prefixes);
    return status;
}
