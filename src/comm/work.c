#include "comm/work.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/limits.h"
#include "comm/callbacks.h"
#include "comm/comm.h"
#include "comm/device/flight.h"
#include "comm/history.h"
#include "comm/progress.h"
#include "comm/timeline.h"

void work_init(ddp_work *work, ddp_comm *comm) {
    work->comm = comm;
    atomic_init(&work->status, DDP_PENDING);
    work->submitted.timeout = 0;
    work->submitted.storage = NULL;
    work->on_start = NULL;
    work->on_success = NULL;
    work->on_end_locked = NULL;
    work->owner = NULL;
    work->awaits_callbacks = work->is_held = false;
    work->journey = NULL;
    work->references = 0;
    work->user_callback = NULL;
    work->record = NULL;
}

ddp_status work_create_locked(ddp_comm *comm, ddp_work **created) {
    context *owner = comm->context;
    if (owner->handles_in_use == LIMIT_WORK) {
        return status_fail(DDP_ERROR_RESOURCE,
                           "At most %d work handles may be pending or unreleased. Wait for some, "
                           "and release them.",
                           LIMIT_WORK);
    }
    ddp_work *work = owner->spare_handles;
    if (work) {
        owner->spare_handles = work->next;
    } else {
        work = malloc(sizeof *work);
        if (!work) return status_fail_errno(ENOMEM, "Cannot allocate a work handle");
    }
    work_init(work, comm);
    work->references = 2;
    owner->handles_in_use++;
    comm_retain(comm);
    *created = work;
    return DDP_OK;
}

static void drop_reference(ddp_work *work) {
    if (--work->references > 0) return;
    context *owner = work->comm->context;
    work->next = owner->spare_handles;
    owner->spare_handles = work;
    owner->handles_in_use--;
}

void work_release(ddp_work *work) {
    ddp_comm *comm = work->comm;
    context_lock(comm->context);
    drop_reference(work);
    context_unlock(comm->context);
    comm_release(comm);
}

ddp_status work_test(ddp_work *work) {
    ddp_status status = atomic_load_explicit(&work->status, memory_order_acquire);
    if (status == DDP_OK || status == DDP_PENDING) return status;
    return status_fail(status, "%s", work->message);
}

static void run_user_callback(void *owner) {
    ddp_work *work = owner;
    work->user_callback(work->user, work_test(work));
    work_release(work);
}

void work_complete_locked(ddp_work *work, ddp_status status, const char *message) {
    context *owner = work->comm->context;
    if (work->submitted.storage) pool_give(&owner->pool, work->submitted.storage);
    if (work->record) history_end_locked(work, status, clock_ticks());
    work->message = message;
    atomic_store_explicit(&work->status, status, memory_order_release);
    if (work->user_callback) callbacks_post_locked(work->comm, &work->completion);
    if (work->on_end_locked) {
        work->on_end_locked(work, status);
    } else if (work->references > 0) {
        drop_reference(work);
    }
    doorbell_ring(owner->bell);
}

ddp_status work_on_complete(ddp_work *work, ddp_work_fn user_callback, void *user) {
    context *owner = work->comm->context;
    context_lock(owner);
    if (work->user_callback) {
        context_unlock(owner);
        return status_fail(DDP_ERROR_STATE, "ddp_work_on_complete: this work already has a "
                                            "callback. Call the second one from the first.");
    }
    work->user_callback = user_callback;
    work->user = user;
    work->completion = (callback){.run = run_user_callback, .owner = work};
    work->references++;
    comm_retain(work->comm);
    bool runs_here = work->comm->is_closed;
    if (!runs_here && work->status != DDP_PENDING)
        callbacks_post_locked(work->comm, &work->completion);
    context_unlock(owner);
    if (runs_here) run_user_callback(work);
    return DDP_OK;
}

static bool is_complete(const void *subject) {
    const ddp_work *work = subject;
    return atomic_load_explicit(&work->status, memory_order_relaxed) != DDP_PENDING;
}

static wait_end wait_locked(ddp_work *work, double seconds, bool is_interruptible) {
    const wait_goal goal = {.is_met_locked = is_complete,
                            .subject = work,
                            .seconds = seconds,
                            .is_interruptible = is_interruptible,
                            .awaits_callbacks = work->awaits_callbacks};
    ddp_comm *comm = work->comm;
    history_count_waiter_locked(comm, 1);
    wait_end end = work->journey ? flights_wait_for_locked(comm->device, goal)
                                 : progress_wait_locked(comm->context, &goal);
    history_count_waiter_locked(comm, -1);
    timeline_report_failure_locked(comm->context);
    return end;
}

ddp_status work_wait(ddp_work *work, double seconds) {
    context_lock(work->comm->context);
    wait_locked(work, seconds, true);
    context_unlock(work->comm->context);
    return work_test(work);
}

void work_poll(ddp_work *work) {
    context_lock(work->comm->context);
    wait_locked(work, 0, false);
    context_unlock(work->comm->context);
}

ddp_status work_block_locked(ddp_work *work, const char *function) {
    if (wait_locked(work, -1, true) == WAIT_INTERRUPTED) {
        comm_fail_here_locked(work->comm, DDP_ERROR_INTERRUPTED, "was interrupted in %s.",
                              function);
        wait_locked(work, -1, false);
        /* The host has seen its signal, so it must not also see success. */
        return comm_check_locked(work->comm, function);
    }
    return work_test(work);
}
