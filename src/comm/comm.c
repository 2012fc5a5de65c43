#include "comm/comm.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "comm/callbacks.h"
#include "comm/context.h"
#include "comm/device/flight.h"
#include "comm/mailbag.h"
#include "comm/progress.h"
#include "comm/queue.h"
#include "comm/timeline.h"
#include "comm/work.h"

ddp_status comm_make(context *owner, uint64_t id, const int32_t *job_ranks, int32_t size,
                     ddp_comm **made) {
    ddp_comm *comm = calloc(1, sizeof *comm);
    if (!comm) return status_fail_errno(ENOMEM, "Cannot create a communicator");
    comm->context = owner;
    comm->references = 1;
    comm->id = id;
    comm->timeout = owner->settings.timeout;
    list_init(&comm->mail.pending);
    ddp_status status = team_init(&comm->team, &owner->job, job_ranks, size);
    if (status == DDP_OK) status = mailbag_open(comm);
    if (status != DDP_OK) {
        team_free(&comm->team);
        free(comm);
        return status;
    }
    comm->rank = comm->team.rank;
    comm->size = size;
    comm->engine = comm->team.hosts.host_count == 1 ? owner->shm_engine : owner->p2p_engine;
    atomic_fetch_add(&owner->references, 1);
    context_lock(owner);
    owner->open_comms++;
    comm->serial = owner->comms_made++;
    context_unlock(owner);
    *made = comm;
    return DDP_OK;
}

ddp_status comm_create(const ddp_comm_options *options, ddp_comm **created) {
    context *owner = NULL;
    ddp_comm *comm = NULL;
    ddp_status status = context_create(options, &owner);
    if (status != DDP_OK) return status;
    status = comm_make(owner, 0, NULL, owner->job.size, &comm);
    if (status != DDP_OK) context_stop(owner);
    context_release(owner);
    if (status != DDP_OK) return status;

    channel *first = NULL;
    channel_address unused = 0;
    status = comm->engine->functions->open(comm->engine, comm->id, &comm->team, &first, &unused);
    if (status != DDP_OK) {
        comm_destroy(comm);
        return status;
    }
    context_lock(comm->context);
    queue_open_locked(&comm->order, comm, comm->engine, first);
    context_unlock(comm->context);
    *created = comm;
    return DDP_OK;
}

static bool is_idle(const void *subject) {
    const ddp_comm *comm = subject;
    for (const queue *each = comm->queues; each; each = each->next_in_comm) {
        if (each->head) return false;
    }
    return mailbag_is_empty(&comm->mail) &&
           (!comm->device || list_is_empty(&comm->device->flights));
}

static bool has_no_callbacks(const void *subject) {
    return ((const ddp_comm *)subject)->waiting_callbacks == 0;
}

/* Names the running operation, if any, and this rank as the cause. */
static void begin_own_failure(const ddp_comm *comm, ddp_status status, failure *cause) {
    const ddp_work *running = comm->order.head;
    failure_begin(cause, status, comm->rank, running ? &running->submitted.call : NULL,
                  comm->order.completed + 1);
    failure_append_rank(cause, &comm->team, comm->rank);
}

static bool is_refusal(const ddp_work *work) {
    return work && work->submitted.call.signature.kind == COLLECTIVE_REFUSED;
}

/* A caller cannot wait for a refusal, and often leaves because of it: that is the cause to report.
 */
static bool find_pending_refusal(const ddp_comm *comm, failure *cause) {
    const ddp_work *first = comm->order.head;
    if (!is_refusal(first) || !is_refusal(comm->order.tail)) return false;
    begin_own_failure(comm, DDP_ERROR_MISMATCH, cause);
    failure_append(cause, " left after a call that was refused (%s).", first->submitted.call.label);
    return true;
}

void comm_leave_queue_locked(queue *left) {
    failure cause;
    if (left->channel && find_pending_refusal(left->comm, &cause))
        left->engine->leave(left->channel, left->completed, &cause);
    queue_close_locked(left);
}

static void fail_pending_locked(ddp_comm *comm) {
    failure cause;
    if (find_pending_refusal(comm, &cause)) {
        queue_fail_all_locked(comm, &cause);
    } else {
        comm_fail_here_locked(comm, DDP_ERROR_ABORTED,
                              "destroyed its communicator with work pending. Wait for it first.");
    }
}

void comm_destroy(ddp_comm *comm) {
    context *owner = comm->context;
    context_lock(owner);
    const launcher leaving = {.device = comm->device, .function = "ddp_comm_destroy"};
    if (leaving.device) flights_drain_locked(&leaving, true);
    comm->is_destroyed = true;
    if (!is_idle(comm)) {
        fail_pending_locked(comm);
        if (leaving.device) flights_drain_locked(&leaving, false);
        progress_wait_locked(
            owner, &(wait_goal){.is_met_locked = is_idle, .subject = comm, .seconds = -1});
    }
    while (comm->queues) queue_close_locked(comm->queues);
    mailbag_close_locked(comm);
    if (leaving.device) attachment_close_locked(leaving.device);
    if (!callbacks_run_here_locked(owner)) {
        progress_wait_locked(
            owner, &(wait_goal){.is_met_locked = has_no_callbacks, .subject = comm, .seconds = -1});
    }
    timeline_report_failure_locked(owner);
    comm->is_closed = true;
    bool was_last = --owner->open_comms == 0;
    context_unlock(owner);
    if (was_last) timeline_save(owner);
    if (was_last) context_stop(owner);
    comm_release(comm);
}

void comm_release(ddp_comm *comm) {
    if (atomic_fetch_sub(&comm->references, 1) != 1) return;
    team_free(&comm->team);
    free(comm->subsets);
    attachment_free(comm->device);
    context_release(comm->context);
    free(comm);
}

ddp_status comm_check_locked(const ddp_comm *comm, const char *function) {
    if (comm->failure.status != DDP_OK) {
        return status_fail(comm->failure.status, "%s", comm->failure.message);
    }
    if (comm->is_destroyed) {
        return status_fail(DDP_ERROR_STATE, "%s: the communicator has been destroyed.", function);
    }
    return DDP_OK;
}

void comm_fail_here_locked(ddp_comm *comm, ddp_status status, const char *format, ...) {
    char what[MESSAGE_CAPACITY];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);

    failure cause;
    begin_own_failure(comm, status, &cause);
    failure_append(&cause, " %s", what);
    queue_fail_all_locked(comm, &cause);
}

void comm_fail_with_message_locked(ddp_comm *comm, ddp_status status) {
    comm_fail_here_locked(comm, status, "failed: %s", status_message());
}

ddp_status comm_fail_locally(ddp_comm *comm, ddp_status status, const char *function) {
    context_lock(comm->context);
    comm_fail_here_locked(comm, status, "failed in %s: %s", function, status_message());
    context_unlock(comm->context);
    return status;
}

void comm_submit_locked(ddp_work *work) {
    if (collective_is_message(&work->submitted.call)) {
        mailbag_submit_locked(work);
    } else {
        queue_submit_locked(&work->comm->order, work);
    }
}

ddp_status comm_create_work_locked(ddp_comm *comm, ddp_work **created) {
    ddp_status status = work_create_locked(comm, created);
    /* With no place in the order, this rank's next call would pair with the wrong one. */
    if (status != DDP_OK) comm_fail_with_message_locked(comm, status);
    return status;
}

static void submit(ddp_work *work, const submission *asked) {
    submission_copy(&work->submitted, asked);
    comm_submit_locked(work);
}

ddp_status comm_block_on(ddp_work *work, const char *function) {
    ddp_comm *comm = work->comm;
    context_lock(comm->context);
    ddp_status status = comm_check_locked(comm, function);
    if (status != DDP_OK) {
        pool_give(&comm->context->pool, work->submitted.storage);
    } else if (collective_is_message(&work->submitted.call)) {
        mailbag_submit_locked(work);
        status = work_block_locked(work, function);
    } else if (!queue_submit_and_try_locked(&comm->order, work)) {
        status = work_block_locked(work, function);
    }
    context_unlock(comm->context);
    return status;
}

ddp_status comm_run(ddp_comm *comm, const submission *asked, const char *function,
                    ddp_work **handle) {
    if (!handle) {
        ddp_work work;
        work_init(&work, comm);
        submission_copy(&work.submitted, asked);
        return comm_block_on(&work, function);
    }
    context_lock(comm->context);
    ddp_status status = comm_check_locked(comm, function);
    if (status == DDP_OK) status = comm_create_work_locked(comm, handle);
    if (status == DDP_OK) {
        submit(*handle, asked);
        progress_hand_over_locked(comm->context);
    } else {
        pool_give(&comm->context->pool, asked->storage);
    }
    context_unlock(comm->context);
    return status;
}

ddp_status comm_exchange(ddp_comm *comm, const collective *purpose, const void *own, void *all,
                         size_t bytes, const char *function) {
    submission asked = {.call = *purpose};
    collective *call = &asked.call;
    call->signature.kind = COLLECTIVE_ALLGATHER;
    call->signature.dtype = DDP_UINT8;
    call->signature.count = call->bytes = bytes;
    call->in = own;
    call->out = all;
    return comm_run(comm, &asked, function, NULL);
}

void comm_refuse(ddp_comm *comm, const char *reason) {
    submission asked = {.call.signature.kind = COLLECTIVE_REFUSED};
    text_copy_printable(asked.call.label, sizeof asked.call.label, reason);

    ddp_work *work = NULL;
    context_lock(comm->context);
    if (comm->failure.status == DDP_OK && !comm->is_destroyed &&
        comm_create_work_locked(comm, &work) == DDP_OK) {
        submit(work, &asked);
    }
    context_unlock(comm->context);
    if (!work) return;
    /* Publish the reason now, as the caller may well exit next. */
    work_poll(work);
    work_release(work);
}

const failure *comm_find_failure(ddp_comm *comm) {
    context *owner = comm->context;
    context_lock(owner);
    /* Pending work finds the failure by itself, and may yet complete before it. */
    failure cause;
    if (comm->failure.status == DDP_OK && !comm->is_destroyed && is_idle(comm) &&
        comm->order.engine->find_failure(comm->order.channel, &cause)) {
        queue_fail_all_locked(comm, &cause);
    }
    const failure *found = comm->failure.status != DDP_OK ? &comm->failure : NULL;
    context_unlock(owner);
    return found;
}
