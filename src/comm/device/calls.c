#include "comm/device/calls.h"

#include <errno.h>

#include "comm/callbacks.h"
#include "comm/comm.h"
#include "comm/context.h"
#include "comm/device/launch.h"
#include "comm/device/leg.h"
#include "comm/group.h"
#include "comm/work.h"

/* CU_STREAM_PER_THREAD, which would mean another stream on NCCL's thread. */
enum { STREAM_OF_EACH_THREAD = 2 };

/* Calls that were submitted together, on one flight. */
struct journey {
    attachment *device;
    flight *flight;
    ddp_work *outcome; /* or NULL */
    bool has_staged, writes_message;
    bool has_event; /* recorded after all of its work, or after NCCL's while some is staged */
    int unprepared; /* before a staged output can be delivered: the launch, and the host's work */
    callback delivery;
    size_t leg_count, nccl_count;
    nccl_call *nccl_calls;
    leg legs[];
};

ddp_status device_check_call(ddp_comm *comm, const submission *asked, const char *function) {
    attachment *device = comm->device;
    if (device && device->gpu != asked->device)
        return attachment_open(comm, asked->device, function,
                               &device); /* refuses, with no context */
    ddp_status status = gpu_enter(asked->device);
    if (status != DDP_OK) return status;
    status = leg_check(comm, asked, function);
    if (status == DDP_OK) status = attachment_open(comm, asked->device, function, &device);
    gpu_leave(asked->device);
    return status;
}

static void free_locked(journey *self, bool is_idle) {
    for (size_t i = 0; i < self->leg_count; i++)
        leg_free_locked(&self->legs[i], self->device, is_idle);
    pool_give(&self->device->comm->context->pool, self);
}

static void end_locked(void *owner, ddp_status status, bool is_idle) {
    journey *self = owner;
    ddp_work *outcome = self->outcome;
    free_locked(self, is_idle);
    if (!outcome) return;
    outcome->journey = NULL;
    work_complete_locked(outcome, status, outcome->comm->failure.message);
}

static ddp_status copy_outputs(journey *self, gpu_stream stream) {
    attachment *device = self->device;
    ddp_status status = DDP_OK;
    if (self->nccl_count > 0) status = gpu_stream_wait(device->gpu, stream, self->flight->event);
    for (size_t i = 0; status == DDP_OK && i < self->leg_count; i++)
        status = leg_deliver(&self->legs[i], device, stream);
    return status == DDP_OK ? flight_record_event(self->flight, stream) : status;
}

/* On the callback thread, where the driver may block without holding up any rank. */
static void deliver(void *owner) {
    journey *self = owner;
    attachment *device = self->device;
    ddp_comm *comm = device->comm;
    ddp_status status = gpu_enter(device->gpu);
    if (status == DDP_OK) {
        status = copy_outputs(self, device->copies);
        flight_seal(self->flight, device->copies);
        gpu_leave(device->gpu);
    }
    context_lock(comm->context);
    if (status != DDP_OK) comm_fail_with_message_locked(comm, status);
    self->has_event = status == DDP_OK;
    flight_let_go_locked(self->flight);
    doorbell_ring(comm->context->bell);
    context_unlock(comm->context);
}

static void count_down_locked(journey *self) {
    ddp_comm *comm = self->device->comm;
    if (--self->unprepared > 0) return;
    if (self->has_staged && comm->failure.status == DDP_OK) {
        self->delivery = (callback){.run = deliver, .owner = self};
        callbacks_post_locked(comm, &self->delivery);
    } else {
        flight_let_go_locked(self->flight);
    }
}

static void end_on_host(ddp_work *work, ddp_status status) {
    (void)status; /* a failure has poisoned the communicator, which fails the flight */
    journey *self = work->owner;
    self->flight->host_operations--;
    if (work == self->legs[0].work && !collective_is_message(&work->submitted.call))
        self->flight->call_number = work->comm->order.completed;
    count_down_locked(self);
}

static void sign_group(journey *self, uint32_t all) {
    for (size_t i = 0; i < self->leg_count; i++) {
        signature *agreed = &self->legs[i].work[0].submitted.call.signature;
        agreed->flags |= SIGNATURE_GROUP;
        agreed->parts_hash = all;
    }
}

static ddp_status prepare(journey *self, const submission *calls, size_t count) {
    ddp_status status = DDP_OK;
    self->nccl_calls = (nccl_call *)(void *)&self->legs[count];
    while (status == DDP_OK && self->leg_count < count) {
        leg *next = &self->legs[self->leg_count];
        status = leg_prepare(next, self->device, &calls[self->leg_count++]);
        self->has_staged |= next->is_staged;
        self->writes_message |= next->asked.message != NULL;
        if (!next->is_staged)
            self->nccl_calls[self->nccl_count++] = (nccl_call){&next->asked.call, next->asked.peer};
    }
    if (!self->has_staged) return status;
    /* Also after a failure, so that no copy is under way when the pinned memory is given back. */
    ddp_status waited = gpu_stream_synchronize(self->device->gpu, calls->stream);
    return status != DDP_OK ? status : waited;
}

static ddp_status depart_locked(journey *self, const launcher *caller, ddp_work **handle) {
    ddp_comm *comm = self->device->comm;
    const submission *first = &self->legs[0].asked;
    int32_t peer = collective_is_message(&first->call) ? first->peer : -1;
    flight *carrier = NULL;
    ddp_status status = flight_start_locked(caller, &first->call, peer, &carrier);
    if (status != DDP_OK) return status;
    self->flight = carrier;
    if (handle) status = comm_create_work_locked(comm, handle);
    if (status != DDP_OK) {
        flight_let_go_locked(carrier);
        return status;
    }
    if (handle) {
        self->outcome = *handle;
        self->outcome->journey = self;
        self->outcome->awaits_callbacks = self->has_staged;
    }
    carrier->holds++; /* one for the caller, and one until count_down_locked is through */
    carrier->is_awaited = !handle;
    carrier->on_landed_locked = end_locked;
    carrier->owner = self;
    if (first->timeout > 0) carrier->timeout = first->timeout;
    for (size_t i = 0; i < self->leg_count; i++) {
        for (int k = 0; k < self->legs[i].work_count; k++) {
            ddp_work *work = &self->legs[i].work[k];
            work->owner = self;
            work->on_end_locked = end_on_host;
            carrier->host_operations++;
            comm_submit_locked(work);
        }
    }
    self->unprepared = carrier->host_operations + 1;
    return DDP_OK;
}

static ddp_status launch(journey *self, const launcher *caller, bool is_in_callers_stream) {
    attachment *device = self->device;
    flight *carrier = self->flight;
    gpu_stream stream = self->legs[0].asked.stream;
    ddp_status status = DDP_OK;
    if (!is_in_callers_stream) {
        status = flight_record_event(carrier, stream);
        stream = device->stream;
        if (status == DDP_OK) status = gpu_stream_wait(device->gpu, stream, carrier->event);
    }
    if (status != DDP_OK) return status;
    status = launch_calls(caller, carrier, self->nccl_calls, self->nccl_count, stream);
    if (status == DDP_OK && !is_in_callers_stream) status = flight_record_event(carrier, stream);
    if (!self->has_staged || status != DDP_OK) flight_seal(carrier, stream);
    return status;
}

static bool is_ready_for_streams(const void *subject) {
    const journey *self = subject;
    if (self->device->comm->failure.status != DDP_OK) return true;
    return self->has_event && (!self->writes_message || self->flight->host_operations == 0);
}

/* The caller holds the flight, so that its event stays its own. Lets go of the lock. */
static ddp_status order_stream_locked(journey *self, const launcher *caller, gpu_stream stream) {
    attachment *device = self->device;
    context *owner = device->comm->context;
    if (!is_ready_for_streams(self)) {
        launcher waiting = *caller;
        waiting.awaits_callbacks = true;
        flights_wait_locked(&waiting, is_ready_for_streams, self);
    }
    if (device->comm->failure.status != DDP_OK) return device->comm->failure.status;
    self->flight->is_awaited = true;
    context_unlock(owner);
    ddp_status status = gpu_stream_wait(device->gpu, stream, self->flight->event);
    context_lock(owner);
    return status;
}

/* Whoever is told of a failure may free the buffers next. */
static ddp_status report_failure_locked(const launcher *caller, ddp_status status) {
    ddp_comm *comm = caller->device->comm;
    comm_fail_here_locked(comm, status, "failed in %s: %s", caller->function, status_message());
    flights_drain_locked(&(launcher){.device = caller->device, .function = caller->function},
                         false);
    return comm_check_locked(comm, caller->function);
}

static ddp_status fly(journey *self, const launcher *caller, ddp_work **handle) {
    attachment *device = self->device;
    context *owner = device->comm->context;
    gpu_stream stream = self->legs[0].asked.stream;
    bool uses_nccl = self->nccl_count > 0;
    bool is_in_callers_stream = !handle && !self->has_staged && !self->writes_message &&
                                (uintptr_t)stream != STREAM_OF_EACH_THREAD;
    ddp_status status = uses_nccl ? launch_take_turn(caller, self) : DDP_OK;
    context_lock(owner);
    if (status == DDP_OK) status = depart_locked(self, caller, handle);
    if (status != DDP_OK) {
        launch_end_turn(device->gpu, self);
        free_locked(self, true);
        comm_fail_with_message_locked(device->comm, status);
        context_unlock(owner);
        return status;
    }
    if (self->has_staged) progress_hand_over_locked(owner);
    if (uses_nccl) {
        context_unlock(owner);
        status = launch(self, caller, is_in_callers_stream);
        launch_end_turn(device->gpu, self);
        context_lock(owner);
        self->has_event = status == DDP_OK && !self->has_staged;
    }
    if (status != DDP_OK) comm_fail_with_message_locked(device->comm, status);
    count_down_locked(self);
    if (status == DDP_OK && !handle && !is_in_callers_stream)
        status = order_stream_locked(self, caller, stream);
    flight_let_go_locked(self->flight);
    if (status != DDP_OK && !handle) status = report_failure_locked(caller, status);
    context_unlock(owner);
    return handle ? DDP_OK : status;
}

static ddp_status run_entered(ddp_comm *comm, const submission *calls, size_t count, bool is_group,
                              const char *function, ddp_work **handle) {
    const launcher caller = {comm->device, function, .is_interruptible = true};
    bool has_collective = false;
    for (size_t i = 0; i < count; i++) has_collective |= !collective_is_message(&calls[i].call);

    context_lock(comm->context);
    ddp_status status = comm_check_locked(comm, function);
    journey *self =
        pool_take(&comm->context->pool, sizeof *self + count * (sizeof(leg) + sizeof(nccl_call)));
    context_unlock(comm->context);
    if (self) *self = (journey){.device = caller.device};
    if (status == DDP_OK && !self) status = status_fail_errno(ENOMEM, "Cannot submit a call");
    bool needs_refusal = has_collective;
    if (status == DDP_OK && has_collective) {
        status = attachment_connect(caller.device, function);
        needs_refusal = status == DDP_OK;
    }
    if (status == DDP_OK) status = prepare(self, calls, count);
    if (status == DDP_OK) {
        if (is_group) sign_group(self, group_hash(calls, count));
        return fly(self, &caller, handle);
    }
    context_lock(comm->context);
    for (size_t i = self ? self->leg_count : 0; i < count; i++)
        pool_give(&comm->context->pool, calls[i].storage);
    if (self) free_locked(self, true);
    context_unlock(comm->context);
    if (needs_refusal) comm_refuse(comm, status_message());
    return status;
}

ddp_status device_run(ddp_comm *comm, const submission *calls, size_t count, bool is_group,
                      const char *function, ddp_work **handle) {
    ddp_status status = gpu_enter(calls->device);
    if (status != DDP_OK) {
        for (size_t i = 0; i < count; i++) context_give_storage(comm->context, calls[i].storage);
        return comm_fail_locally(comm, status, function);
    }
    status = run_entered(comm, calls, count, is_group, function, handle);
    gpu_leave(calls->device);
    return status;
}

static ddp_status wait_on_stream_entered(ddp_work *work, const launcher *caller, void *stream) {
    context *owner = work->comm->context;
    ddp_status status = DDP_PENDING;
    context_lock(owner);
    journey *self = work->journey;
    if (self) {
        self->flight->holds++;
        status = order_stream_locked(self, caller, stream);
        flight_let_go_locked(self->flight);
        if (status != DDP_OK) status = report_failure_locked(caller, status);
    }
    context_unlock(owner);
    return self ? status : work_wait(work, -1);
}

ddp_status device_wait_on_stream(ddp_work *work, void *stream, const char *function) {
    const launcher caller = {work->comm->device, function, .is_interruptible = true};
    if (!caller.device || work->status != DDP_PENDING) return work_wait(work, -1);
    gpu *device = caller.device->gpu;
    ddp_status status = gpu_enter(device);
    if (status != DDP_OK) return status;
    status = gpu_check_stream(device, stream, function);
    if (status == DDP_OK) status = wait_on_stream_entered(work, &caller, stream);
    gpu_leave(device);
    return status;
}

ddp_status device_synchronize(ddp_comm *comm, const char *function) {
    const launcher caller = {comm->device, function, .is_interruptible = true};
    context_lock(comm->context);
    if (caller.device) flights_drain_locked(&caller, false);
    ddp_status status = comm_check_locked(comm, function);
    context_unlock(comm->context);
    return status;
}
