/* The life of a bucket set, up to its first step and after its last. */
#include "train/buckets.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/limits.h"
#include "comm/comm.h"
#include "comm/queue.h"
#include "train/device/set.h"
#include "train/strategy.h"

ddp_status buckets_create(ddp_comm *comm, const ddp_buckets_options *options,
                          ddp_buckets **created) {
    const kernel_set *kernels = NULL;
    ddp_status status = tensors_select_kernels(&kernels);
    if (status != DDP_OK) return status;
    ddp_buckets *set = calloc(1, sizeof *set);
    if (!set) return status_fail_errno(ENOMEM, "Cannot create a bucket set");
    set->comm = comm;
    set->options = *options;
    set->strategy = strategy_find(options->strategy);
    set->kernels = kernels;
    set->update.treatment = UNTREATED;
    if (!options->bucket_bytes) set->options.bucket_bytes = comm->context->settings.bucket_bytes;
    comm_retain(comm);
    if (options->reduce_comm) comm_retain(options->reduce_comm);
    if (options->servers && !(set->options.servers = strdup(options->servers)))
        status = status_fail_errno(ENOMEM, "Cannot create a bucket set");
    if (status == DDP_OK && options->device_type == DDP_DEVICE_CUDA)
        status = device_set_create(set);
    if (status != DDP_OK) buckets_destroy(set);
    if (status == DDP_OK) *created = set;
    return status;
}

static void free_storage(ddp_buckets *set) {
    substitute_stop(set);
    if (set->strategy->release) set->strategy->release(set);
    if (set->device) device_set_free_storage(set);
    residuals_free(&set->residuals);
    step_free(&set->step);
    if (set->memory) arena_block_release(set->memory);
    if (set->parameter_memory) arena_block_release(set->parameter_memory);
    free(set->update.all_hashes);
    free(set->buckets);
    set->update.all_hashes = NULL;
    set->strategy_state = NULL;
    set->memory = set->parameter_memory = NULL;
    set->buckets = NULL;
}

void buckets_destroy(ddp_buckets *set) {
    context_lock(set->comm->context);
    step_abandon_locked(set);
    comm_leave_queue_locked(&set->queue);
    context_unlock(set->comm->context);
    free_storage(set);
    for (int32_t i = 0; i < set->tensor_count; i++) free(set->tensors[i].name);
    free(set->tensors);
    free(set->update.groups);
    free((char *)set->options.servers);
    free(set->device);
    if (set->options.reduce_comm) comm_release(set->options.reduce_comm);
    comm_release(set->comm);
    free(set);
}

ddp_status buckets_declare(ddp_buckets *set, const ddp_tensor *tensor, int32_t *index) {
    if (set->is_committed) {
        return status_fail(DDP_ERROR_STATE, "ddp_buckets_declare: the set is already committed. A "
                                            "changed model needs a new set.");
    }
    if (set->tensor_count == LIMIT_TENSORS) {
        return status_fail(DDP_ERROR_RESOURCE,
                           "ddp_buckets_declare: a set holds at most %d tensors. Use several sets.",
                           LIMIT_TENSORS);
    }
    if (set->device && tensor->data) {
        ddp_status status =
            device_set_check_memory(set, tensor->data, tensor->count * dtype_size(tensor->dtype),
                                    "ddp_buckets_declare", "data");
        if (status != DDP_OK) return status;
    }
    if (set->tensor_count == set->tensor_capacity) {
        size_t capacity = size_max(16, 2 * (size_t)set->tensor_capacity);
        gradient *grown = realloc(set->tensors, capacity * sizeof *grown);
        if (!grown) return status_fail_errno(ENOMEM, "Cannot declare a tensor");
        set->tensors = grown;
        set->tensor_capacity = (int32_t)capacity;
    }
    char *name = strdup(tensor->name ? tensor->name : "");
    if (!name) return status_fail_errno(ENOMEM, "Cannot declare a tensor");
    if (index) *index = set->tensor_count;
    set->tensors[set->tensor_count++] = (gradient){
        .name = name, .count = tensor->count, .dtype = tensor->dtype, .registered = tensor->data};
    return DDP_OK;
}

static ddp_status allocate_on_host(ddp_buckets *set, size_t bytes) {
    ddp_status status = arena_allocate(set->comm->context->arena, bytes, &set->memory);
    if (status != DDP_OK) return status;
    set->data = set->memory->data;
    if (set->strategy->holds_parameters) {
        status = arena_allocate(set->comm->context->arena, bytes, &set->parameter_memory);
        if (status != DDP_OK) return status;
        set->parameters = set->parameter_memory->data;
        set->update.all_hashes = calloc((size_t)set->comm->size, sizeof *set->update.all_hashes);
        if (!set->update.all_hashes) return status_fail_errno(ENOMEM, "Cannot plan the updates");
    }
    return residuals_allocate(set, bytes);
}

/* Everything that can fail on this rank alone, so that it can still be refused in order. */
static ddp_status prepare(ddp_buckets *set, channel **own_end, channel_address *address) {
    if (set->is_committed) {
        return status_fail(DDP_ERROR_STATE, "ddp_buckets_commit: the set is already committed.");
    }
    context *owner = set->comm->context;
    context_lock(owner);
    ddp_status status = comm_check_locked(set->comm, "ddp_buckets_commit");
    set->id = set->comm->sets_committed + 1;
    context_unlock(owner);

    size_t bytes = 0;
    if (status == DDP_OK) status = layout_plan(set, &bytes);
    if (status == DDP_OK) status = step_allocate(set);
    if (status == DDP_OK)
        status = set->device ? device_set_allocate(set, bytes) : allocate_on_host(set, bytes);
    if (status == DDP_OK && set->strategy->prepare) status = set->strategy->prepare(set);
    if (status == DDP_OK) status = substitute_start(set);
    if (status == DDP_OK) {
        engine *chosen = set->comm->engine;
        status = chosen->functions->open(chosen, comm_name_part(set->comm, PART_BUCKETS, set->id),
                                         &set->comm->team, own_end, address);
    }
    if (status != DDP_OK) free_storage(set);
    return status;
}

ddp_status buckets_commit(ddp_buckets *set) {
    ddp_comm *comm = set->comm;
    channel *own_end = NULL;
    channel_address address = 0;
    ddp_status status = DDP_OK;
    if (set->device)
        status = attachment_establish(comm, set->options.device_index, "ddp_buckets_commit");
    if (status != DDP_OK) return status;
    status = prepare(set, &own_end, &address);
    if (status != DDP_OK) {
        comm_refuse(comm, status_message());
        return status;
    }
    status = agreement_reach(set, own_end, address);
    if (status != DDP_OK) {
        comm->engine->functions->close(own_end);
        free_storage(set);
        return status;
    }
    context_lock(comm->context);
    comm->sets_committed++;
    set->queue.bucket_set = set->id;
    queue_open_locked(&set->queue, comm, comm->engine, own_end);
    context_unlock(comm->context);
    if (set->strategy->connect) status = set->strategy->connect(set);
    set->is_committed = status == DDP_OK;
    if (set->is_committed) return DDP_OK;
    context_lock(comm->context);
    queue_close_locked(&set->queue);
    set->queue = (queue){0};
    context_unlock(comm->context);
    free_storage(set);
    return status;
}

void buckets_refuse(ddp_buckets *set) {
    if (!buckets_are_asynchronous(set)) comm_refuse(set->comm, status_message());
}
