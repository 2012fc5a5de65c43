#include "comm/group.h"

#include <errno.h>
#include <stdlib.h>

#include "base/limits.h"
#include "base/text.h"
#include "comm/bundle.h"
#include "comm/comm.h"
#include "comm/context.h"
#include "comm/device/calls.h"
#include "comm/progress.h"
#include "comm/work.h"

static const char function[] = "ddp_group_submit";

ddp_status group_create(ddp_comm *comm, ddp_group **created) {
    ddp_group *self = calloc(1, sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot create a group");
    self->comm = comm;
    comm_retain(comm);
    *created = self;
    return DDP_OK;
}

/* Submitted calls have given their storage away. */
static void empty_locked(ddp_group *self) {
    for (size_t i = 0; i < self->count; i++)
        pool_give(&self->comm->context->pool, self->calls[i].storage);
    self->count = 0;
    self->has_collective = false;
    self->refusal = DDP_OK;
}

void group_destroy(ddp_group *self) {
    context_lock(self->comm->context);
    empty_locked(self);
    context_unlock(self->comm->context);
    comm_release(self->comm);
    free(self->calls);
    free(self);
}

void group_spoil(ddp_group *self, ddp_status status, bool is_collective) {
    self->has_collective |= is_collective;
    if (self->refusal != DDP_OK) return;
    self->refusal = status;
    text_copy(self->message, sizeof self->message, status_message());
}

static ddp_status make_room(ddp_group *self) {
    if (self->count < self->capacity) return DDP_OK;
    if (self->count == LIMIT_WORK) {
        return status_fail(DDP_ERROR_RESOURCE,
                           "A group holds at most %d calls. Submit them in several.", LIMIT_WORK);
    }
    size_t capacity = size_max(8, 2 * self->capacity);
    submission *grown = realloc(self->calls, capacity * sizeof *grown);
    if (!grown) return status_fail_errno(ENOMEM, "Cannot add a call to a group");
    self->calls = grown;
    self->capacity = capacity;
    return DDP_OK;
}

static ddp_status check_alike(const ddp_group *self, const submission *asked) {
    const submission *first = self->count > 0 ? self->calls : asked;
    if (first->device == asked->device && first->stream == asked->stream) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT, "The calls of a group must have the same device and "
                                           "stream. Use a group for each.");
}

ddp_status group_add(ddp_group *self, const submission *asked) {
    bool is_collective = !collective_is_message(&asked->call);
    ddp_status status = check_alike(self, asked);
    if (status == DDP_OK) status = make_room(self);
    if (status != DDP_OK) {
        context_give_storage(self->comm->context, asked->storage);
        group_spoil(self, status, is_collective);
        return status;
    }
    submission_copy(&self->calls[self->count++], asked);
    self->has_collective |= is_collective;
    return DDP_OK;
}

static ddp_status run_locked(ddp_group *self, bundle *packed, ddp_work **handle) {
    ddp_work blocking;
    ddp_status status = DDP_OK;
    if (handle) {
        status = comm_create_work_locked(self->comm, handle);
    } else {
        work_init(&blocking, self->comm);
    }
    if (status != DDP_OK) {
        bundle_drop_locked(packed);
        return status;
    }
    bundle_submit_locked(packed, self->calls, self->count, handle ? *handle : &blocking);
    self->count = 0;
    if (!handle) return work_block_locked(&blocking, function);
    progress_hand_over_locked(self->comm->context);
    return DDP_OK;
}

static ddp_status run_on_device(ddp_group *self, ddp_work **handle) {
    size_t count = self->count;
    self->count = 0;
    self->has_collective = false;
    return device_run(self->comm, self->calls, count, true, function, handle);
}

/* Every operation is signed with all the collectives, so the first shows any difference. */
uint32_t group_hash(const submission *calls, size_t count) {
    uint64_t all = HASH_START;
    for (size_t i = 0; i < count; i++) {
        const collective *call = &calls[i].call;
        if (!collective_is_message(call))
            all = hash_bytes(all, &call->signature, sizeof call->signature);
    }
    return hash_fold(all);
}

ddp_status group_submit(ddp_group *self, ddp_work **handle) {
    if (self->count > 0 && self->calls->device && self->refusal == DDP_OK)
        return run_on_device(self, handle);
    ddp_comm *comm = self->comm;
    bool has_collective = self->has_collective;
    bundle *packed = NULL;
    context_lock(comm->context);
    ddp_status status = comm_check_locked(comm, function);
    if (comm->is_destroyed && comm->failure.status == DDP_OK) status = DDP_ERROR_ABORTED;
    if (status == DDP_OK && self->refusal != DDP_OK) {
        status = status_fail(self->refusal, "%s: a call was refused: %s", function, self->message);
    }
    if (status == DDP_OK) status = bundle_create_locked(comm, self->calls, self->count, &packed);
    if (status == DDP_OK) status = run_locked(self, packed, handle);
    empty_locked(self);
    context_unlock(comm->context);
    if (!packed && has_collective) comm_refuse(comm, status_message());
    return status;
}
