#include "comm/device/attachment.h"

#include <errno.h>
#include <stdlib.h>

#include "comm/comm.h"
#include "comm/device/flight.h"
#include "comm/device/pinned.h"
#include "comm/device/watch.h"
#include "comm/progress.h"

#define SECONDS_FOR_NCCL_TO_END 10.0

static void release_device(attachment *self) {
    gpu_stream_destroy(self->gpu, self->stream);
    gpu_stream_destroy(self->gpu, self->copies);
    if (!self->has_lost_flight) pinned_give(self->gpu, self->board);
    self->stream = self->copies = NULL;
    self->board = NULL;
}

static ddp_status create(ddp_comm *comm, gpu *device, attachment **created) {
    attachment *self = calloc(1, sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot attach a device");
    self->comm = comm;
    self->gpu = device;
    list_init(&self->in_context);
    list_init(&self->flights);
    list_init(&self->spare_flights);
    void *board = NULL;
    ddp_status status = gpu_stream_create(device, &self->stream);
    if (status == DDP_OK) status = gpu_stream_create(device, &self->copies);
    if (status == DDP_OK) status = pinned_take(device, sizeof(noticeboard), &board);
    if (status == DDP_OK) self->board = memset(board, 0, sizeof(noticeboard));
    *created = self;
    return status;
}

static ddp_status add(ddp_comm *comm, gpu *device, const char *function) {
    attachment *made = NULL;
    ddp_status status = create(comm, device, &made);
    context_lock(comm->context);
    if (status == DDP_OK) status = comm_check_locked(comm, function);
    if (status == DDP_OK) status = watch_start_locked(comm->context);
    bool is_first = status == DDP_OK && !comm->device;
    if (is_first) {
        list_append(&comm->context->watch.attachments, &made->in_context);
        comm->device = made;
    }
    context_unlock(comm->context);
    if (made && !is_first) {
        release_device(made);
        attachment_free(made);
    }
    return status;
}

ddp_status attachment_open(ddp_comm *comm, gpu *device, const char *function, attachment **opened) {
    ddp_status status = comm->device ? DDP_OK : add(comm, device, function);
    if (status != DDP_OK) return status;
    *opened = comm->device;
    if ((*opened)->gpu == device) return DDP_OK;
    return status_fail(
        DDP_ERROR_ARGUMENT,
        "%s: device_index is %d, but this communicator uses CUDA device %d. Keep a rank's "
        "data on one GPU, or derive a communicator for each.",
        function, gpu_index(device), gpu_index((*opened)->gpu));
}

ddp_status attachment_establish(ddp_comm *comm, int32_t index, const char *function) {
    gpu *device = NULL;
    attachment *self = NULL;
    ddp_status status = gpu_open(index, function, &device);
    if (status == DDP_OK) status = gpu_enter(device);
    bool is_entered = status == DDP_OK;
    if (status == DDP_OK) status = attachment_open(comm, device, function, &self);
    if (status == DDP_OK) {
        status = attachment_connect(self, function);
    } else {
        comm_refuse(comm, status_message());
    }
    if (is_entered) gpu_leave(device);
    return status;
}

static bool has_ended(const void *subject) { return nccl_comm_has_ended(subject); }

void attachment_close_locked(attachment *self) {
    context *owner = self->comm->context;
    list_remove(&self->in_context);
    if (self->nccl) {
        nccl_comm_end(self->nccl, self->comm->failure.status != DDP_OK);
        progress_wait_locked(owner, &(wait_goal){.is_met_locked = has_ended,
                                                 .subject = self->nccl,
                                                 .seconds = SECONDS_FOR_NCCL_TO_END,
                                                 .polls = true});
    }
    context_unlock(owner);
    bool is_entered = gpu_enter(self->gpu) == DDP_OK;
    flights_free(self, is_entered);
    if (is_entered) {
        release_device(self);
        gpu_leave(self->gpu);
    }
    context_lock(owner);
}

void attachment_free(attachment *self) {
    if (self) nccl_comm_release(self->nccl);
    free(self);
}
