#include "comm/comm.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "comm/context.h"
#include "comm/progress.h"
#include "comm/queue.h"
#include "comm/work.h"

ddp_status comm_create(const ddp_comm_options *options, ddp_comm **created) {
    ddp_comm *comm = calloc(1, sizeof *comm);
    if (!comm) return status_fail_errno(ENOMEM, "Cannot create a communicator");
    ddp_status status = context_create(options, &comm->context);
    if (status != DDP_OK) {
        free(comm);
        return status;
    }
    context *owner = comm->context;
    comm->references = 1;
    comm->rank = owner->job.rank;
    comm->size = owner->job.size;

    channel *first = NULL;
    channel_address unused = 0;
    status =
        owner->engine->functions->open(owner->engine, comm->channels_opened++, &first, &unused);
    if (status != DDP_OK) {
        comm_destroy(comm);
        return status;
    }
    context_lock(owner);
    queue_open_locked(&comm->order, comm, first);
    context_unlock(owner);
    *created = comm;
    return DDP_OK;
}

static bool is_idle(const void *subject) {
    for (const queue *each = ((const ddp_comm *)subject)->queues; each; each = each->next_in_comm) {
        if (each->head) return false;
    }
    return true;
}

static bool is_refusal(const ddp_work *work) {
    return work && work->call.signature.kind == COLLECTIVE_REFUSED;
}

/* A caller cannot wait for a refusal, and often leaves because of it: that is the cause to report.
 */
static void fail_pending_locked(ddp_comm *comm) {
    if (is_refusal(comm->order.head) && is_refusal(comm->order.tail)) {
        comm_fail_here_locked(comm, DDP_ERROR_MISMATCH, "left after a call that was refused (%s).",
                              comm->order.head->call.label);
    } else {
        comm_fail_here_locked(comm, DDP_ERROR_ABORTED,
                              "destroyed its communicator with work pending. Wait for it first.");
    }
}

void comm_destroy(ddp_comm *comm) {
    context *owner = comm->context;
    context_lock(owner);
    comm->is_destroyed = true;
    if (!is_idle(comm)) {
        fail_pending_locked(comm);
        progress_wait_locked(
            owner, &(wait_goal){.is_met_locked = is_idle, .subject = comm, .seconds = -1});
    }
    while (comm->queues) queue_close_locked(comm->queues);
    context_unlock(owner);
    context_stop(owner);
    comm_release(comm);
}

void comm_release(ddp_comm *comm) {
    if (atomic_fetch_sub(&comm->references, 1) != 1) return;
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

    const ddp_work *running = comm->order.head;
    failure cause;
    failure_begin(&cause, status, comm->rank, running ? &running->call : NULL,
                  comm->order.completed + 1);
    failure_append_rank(&cause, &comm->context->job, comm->rank);
    failure_append(&cause, " %s", what);
    queue_fail_all_locked(comm, &cause);
}

static void submit(ddp_work *work, const collective *call, double timeout) {
    memcpy(&work->call, call, offsetof(collective, label));
    work->call.label[0] = '\0';
    if (call->label[0]) text_copy(work->call.label, sizeof work->call.label, call->label);
    work->timeout = timeout;
    queue_submit_locked(&work->comm->order, work);
}

static ddp_status submit_with_handle(ddp_comm *comm, const collective *call, double timeout,
                                     ddp_work **handle) {
    ddp_status status = work_create_locked(comm, handle);
    if (status != DDP_OK) {
        /* With no place in the order, this rank's next call would pair with the wrong one. */
        comm_fail_here_locked(comm, status, "failed: %s", status_message());
        return status;
    }
    submit(*handle, call, timeout);
    return DDP_OK;
}

ddp_status comm_run(ddp_comm *comm, const collective *call, double timeout, const char *function,
                    ddp_work **handle) {
    context_lock(comm->context);
    ddp_status status = comm_check_locked(comm, function);
    if (status == DDP_OK && handle) {
        status = submit_with_handle(comm, call, timeout, handle);
        progress_hand_over_locked(comm->context);
    } else if (status == DDP_OK) {
        ddp_work work;
        work_init(&work, comm);
        submit(&work, call, timeout);
        status = work_block_locked(&work, function);
    }
    context_unlock(comm->context);
    return status;
}

void comm_refuse(ddp_comm *comm, const char *reason) {
    collective call;
    collective_init(&call, (signature){.kind = COLLECTIVE_REFUSED}, NULL, NULL);
    text_copy_printable(call.label, sizeof call.label, reason);

    ddp_work *work = NULL;
    context_lock(comm->context);
    if (comm->failure.status == DDP_OK && !comm->is_destroyed) {
        submit_with_handle(comm, &call, 0, &work);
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
        owner->engine->functions->find_failure(comm->order.channel, &cause)) {
        queue_fail_all_locked(comm, &cause);
    }
    const failure *found = comm->failure.status != DDP_OK ? &comm->failure : NULL;
    context_unlock(owner);
    return found;
}
