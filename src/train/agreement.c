/* Checks that all ranks declared the same tensors, and names the first one that differs. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/dtype.h"
#include "base/hash.h"
#include "base/limits.h"
#include "base/text.h"
#include "comm/comm.h"
#include "comm/queue.h"
#include "train/strategy.h"

typedef struct {
    uint64_t digest, bucket_bytes, method;
    channel_address address;
} declaration;

typedef struct {
    char text[200];
} description;

static const char function[] = "ddp_buckets_commit";

/* With an entry for each rank. */
typedef struct {
    declaration *declared;
    description *sides;
    uint64_t *numbers;
} tables;

static collective purpose_of(const ddp_buckets *set) {
    collective call = {0};
    collective_set_purpose(&call, "commit of bucket set %" PRIu64, set->id);
    return call;
}

static ddp_status exchange(ddp_buckets *set, const void *own, void *all, size_t bytes) {
    const collective purpose = purpose_of(set);
    return comm_exchange(set->comm, &purpose, own, all, bytes, function);
}

/* Of the first `count` tensors, or of all if there are fewer. */
static uint64_t digest(const ddp_buckets *set, uint64_t count) {
    uint64_t hash = HASH_START;
    for (int32_t i = 0; i < set->tensor_count && (uint64_t)i < count; i++) {
        const gradient *tensor = &set->tensors[i];
        const uint64_t shape[] = {tensor->count, (uint64_t)tensor->dtype};
        hash = hash_bytes(hash_text(hash, tensor->name), shape, sizeof shape);
    }
    return hash;
}

/* Bisects over the digests of prefixes, so that the exchanges stay small for any model. */
static ddp_status find_first_difference(ddp_buckets *set, int odd, uint64_t *digests,
                                        uint64_t *index) {
    uint64_t same = 0;
    uint64_t different = LIMIT_TENSORS;
    while (different - same > 1) {
        uint64_t middle = (same + different) / 2;
        uint64_t own = digest(set, middle);
        ddp_status status = exchange(set, &own, digests, sizeof own);
        if (status != DDP_OK) return status;
        *(digests[odd] == digests[0] ? &same : &different) = middle;
    }
    *index = same;
    return DDP_OK;
}

static description describe_tensor(const ddp_buckets *set, uint64_t index) {
    description out = {{0}};
    if (index >= (uint64_t)set->tensor_count) {
        text_append(out.text, sizeof out.text, "absent");
        return out;
    }
    const gradient *tensor = &set->tensors[index];
    char name[128];
    text_copy_printable(name, sizeof name, tensor->name);
    text_append(out.text, sizeof out.text, "\"%s\" with %zu %s values", name, tensor->count,
                dtype_name(tensor->dtype));
    return out;
}

static uint64_t method_of(const ddp_buckets_options *options) {
    return (uint64_t)(uint32_t)options->staleness << 32 | (uint64_t)options->strategy << 24 |
           (uint64_t)options->device_type << 16 | (uint64_t)options->compression << 2 |
           (uint64_t)options->error_feedback << 1 | (options->reduce != NULL);
}

static description describe_method(const ddp_buckets_options *options) {
    description out = {{0}};
    if (options->compression) {
        text_append(out.text, sizeof out.text, "compressed to %s %s error feedback",
                    dtype_name(options->compression), options->error_feedback ? "with" : "without");
    } else {
        text_append(out.text, sizeof out.text, options->reduce ? "the user's own" : "plain");
    }
    if (options->strategy != DDP_STRATEGY_ALLREDUCE) {
        text_append(out.text, sizeof out.text, ", with the %s strategy%s,",
                    strategy_find(options->strategy)->name,
                    options->strategy == DDP_STRATEGY_SHARDED_GRADIENTS ? " for gradients too"
                                                                        : "");
    }
    if (options->staleness)
        text_append(out.text, sizeof out.text, " at staleness %" PRId32 ",", options->staleness);
    if (options->device_type == DDP_DEVICE_CUDA)
        text_append(out.text, sizeof out.text, ", by GPU,");
    return out;
}

static void append_side(failure *cause, const ddp_comm *comm, const description *all, int rank) {
    description shown;
    text_copy_printable(shown.text, sizeof shown.text, all[rank].text);
    failure_append(cause, "%s on ", shown.text);
    failure_append_rank(cause, &comm->team, rank);
}

static ddp_status fail_on_every_rank(ddp_buckets *set, tables all, int odd) {
    ddp_comm *comm = set->comm;
    bool same_tensors = all.declared[odd].digest == all.declared[0].digest;
    bool same_method = all.declared[odd].method == all.declared[0].method;
    uint64_t index = 0;
    description own = {{0}};
    ddp_status status = DDP_OK;
    if (same_tensors && !same_method) {
        own = describe_method(&set->options);
    } else if (same_tensors) {
        text_append(own.text, sizeof own.text, "%zu bytes", set->options.bucket_bytes);
    } else {
        status = find_first_difference(set, odd, all.numbers, &index);
        own = describe_tensor(set, index);
    }
    if (status == DDP_OK) status = exchange(set, &own, all.sides, sizeof own);
    if (status != DDP_OK) return status;

    const collective call = purpose_of(set);
    failure cause;
    context_lock(comm->context);
    failure_begin(&cause, DDP_ERROR_MISMATCH, odd, &call, comm->order.completed);
    if (same_tensors) {
        failure_append(&cause, same_method ? "the bucket size is " : "the reduction is ");
    } else {
        failure_append(&cause, "tensor %" PRIu64 " is ", index);
    }
    append_side(&cause, comm, all.sides, odd);
    failure_append(&cause, ", but ");
    append_side(&cause, comm, all.sides, 0);
    if (same_tensors) {
        failure_append(&cause, ". Give all ranks the same%s.",
                       same_method ? ", also in LIBDDP_BUCKET_BYTES" : "");
    } else {
        failure_append(&cause, ". All ranks must build the same model.");
    }
    queue_fail_all_locked(comm, &cause);
    status = comm_check_locked(comm, function);
    context_unlock(comm->context);
    return status;
}

static ddp_status connect_to_all(ddp_buckets *set, channel *own_end, tables all) {
    ddp_comm *comm = set->comm;
    for (int rank = 0; rank < comm->size; rank++) all.numbers[rank] = all.declared[rank].address;
    ddp_status status = comm->engine->functions->connect(own_end, all.numbers);
    return status == DDP_OK ? DDP_OK : comm_fail_locally(comm, status, function);
}

static ddp_status compare(ddp_buckets *set, channel *own_end, const declaration *own, tables all) {
    const declaration *declared = all.declared;
    ddp_status status = exchange(set, own, all.declared, sizeof *own);
    if (status != DDP_OK) return status;
    for (int rank = 1; rank < set->comm->size; rank++) {
        if (declared[rank].digest != declared[0].digest ||
            declared[rank].method != declared[0].method ||
            declared[rank].bucket_bytes != declared[0].bucket_bytes) {
            return fail_on_every_rank(set, all, rank);
        }
    }
    return connect_to_all(set, own_end, all);
}

ddp_status agreement_reach(ddp_buckets *set, channel *own_end, channel_address address) {
    const declaration own = {.digest = digest(set, LIMIT_TENSORS),
                             .bucket_bytes = set->options.bucket_bytes,
                             .method = method_of(&set->options),
                             .address = address};
    size_t size = (size_t)set->comm->size;
    const tables all = {calloc(size, sizeof *all.declared), calloc(size, sizeof *all.sides),
                        calloc(size, sizeof *all.numbers)};
    ddp_status status = DDP_OK;
    if (all.declared && all.sides && all.numbers) {
        status = compare(set, own_end, &own, all);
    } else {
        status = status_fail_errno(ENOMEM, "Cannot compare the ranks' tensors");
        comm_refuse(set->comm, status_message());
    }
    free(all.numbers);
    free(all.sides);
    free(all.declared);
    return status;
}
