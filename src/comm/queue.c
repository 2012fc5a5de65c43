#include "comm/queue.h"

#include "base/clock.h"
#include "comm/deadline.h"
#include "comm/history.h"
#include "comm/lateness.h"
#include "comm/mailbag.h"
#include "comm/progress.h"
#include "comm/runner.h"
#include "comm/work.h"

#define SHORT_BYTES (64 * KIB)
enum { MOVES_OF_A_SHORT_TURN = 4 };

static bool take_turn_locked(runner *base, bool may_spin, double now);

static void leave(queue *self) {
    const failure *cause = &self->comm->failure;
    self->engine->leave(self->channel, self->completed, cause->status ? cause : NULL);
}

void queue_open_locked(queue *self, ddp_comm *comm, const engine *of_channel, channel *connected) {
    self->runner.take_turn_locked = take_turn_locked;
    self->engine = of_channel->functions;
    self->comm = comm;
    self->channel = connected;
    self->next_in_comm = comm->queues;
    comm->queues = self;
    if (comm->failure.status != DDP_OK) leave(self);
}

void queue_close_locked(queue *self) {
    if (!self->channel) return;
    leave(self);
    self->engine->close(self->channel);
    self->channel = NULL;
    queue **link = &self->comm->queues;
    while (*link != self) link = &(*link)->next_in_comm;
    *link = self->next_in_comm;
}

void queue_fail_all_locked(ddp_comm *comm, const failure *cause) {
    if (comm->failure.status != DDP_OK) return;
    comm->failure = *cause;
    if (cause->status == DDP_ERROR_PEER_LOST)
        lateness_append_own_pause_locked(&comm->failure, comm);
    /* A rank that aborts, or leaves with work pending, needs no report of that. */
    if (cause->status != DDP_ERROR_ABORTED || cause->rank != comm->rank)
        comm->context->has_unreported_failure = true;
    if (cause->rank >= 0 && cause->rank != comm->rank) victim_report(&comm->context->victim_card);
    for (queue *each = comm->queues; each; each = each->next_in_comm) leave(each);
    mailbag_leave_locked(comm);
    doorbell_ring(comm->context->bell);
}

void queue_submit_locked(queue *self, ddp_work *work) {
    atomic_store_explicit(&work->status, DDP_PENDING, memory_order_relaxed);
    work->next = NULL;
    if (self->head) {
        self->tail->next = work;
    } else {
        self->head = work;
        runner_wake_locked(self->comm->context, &self->runner);
    }
    self->tail = work;
}

static engine_step advance_head(queue *self, ddp_work *work, bool may_spin, double now,
                                failure *cause) {
    const engine_functions *run = self->engine;
    bool is_new = !self->has_started;
    if (is_new) {
        if (work->on_start) work->on_start(work);
        run->start(self->channel, &work->submitted.call, self->completed + 1);
        self->has_started = true;
        self->has_warned = false;
    }
    engine_step step = run->advance(self->channel, &self->traffic, cause);
    /* Now that the announcement is on its way, reading the clock delays nobody. */
    if (is_new) self->started_at = clock_ticks();
    /* The first step only announces the operation, so the turn goes on. A short one's goes on to
     * its end. */
    bool is_short = work->submitted.call.bytes <= SHORT_BYTES;
    int moves = is_short ? MOVES_OF_A_SHORT_TURN : is_new;
    int polls = may_spin ? POLLS_PER_TURN : 0;
    bool has_moved = false;
    while (step == STEP_MOVED ? moves-- > 0 : step == STEP_BLOCKED && polls-- > 0) {
        if (step == STEP_MOVED) {
            has_moved = true;
        } else {
            runner_relax();
        }
        step = run->advance(self->channel, &self->traffic, cause);
    }
    if (step == STEP_BLOCKED && !has_moved) {
        return now != 0 && deadline_check(self, work, now, cause) ? STEP_FAILED : STEP_BLOCKED;
    }
    deadline_reset(self);
    if (step == STEP_DONE && work->on_success) work->on_success(work);
    return step == STEP_BLOCKED ? STEP_MOVED : step;
}

/* A second look at the clock would be a tenth of the smallest operations, so they take no time. */
static void record_start(queue *self, ddp_work *work, engine_step first_turn) {
    history_start_locked(work, self->completed + 1, self->bucket_set, self->started_at);
    if (first_turn == STEP_DONE && work->submitted.call.bytes <= KIB &&
        self->comm->team.hosts.host_count == 1) {
        history_end_locked(work, DDP_OK, self->started_at);
    }
}

static void complete_head(queue *self, ddp_status status) {
    ddp_comm *comm = self->comm;
    ddp_work *work = self->head;
    self->head = work->next;
    self->has_started = false;
    if (status == DDP_OK) {
        self->completed++;
        comm->counters.operations++;
    }
    comm->counters.bytes_read += self->traffic.bytes_read;
    comm->counters.bytes_written += self->traffic.bytes_written;
    self->traffic = (traffic){0};
    if (self->head) {
        runner_requeue_locked(comm->context, &self->runner);
    } else {
        runner_rest_locked(comm->context);
    }
    work_complete_locked(work, status, comm->failure.message);
}

static bool take_turn_locked(runner *base, bool may_spin, double now) {
    queue *self = LIST_OWNER(base, queue, runner);
    ddp_comm *comm = self->comm;
    context *owner = comm->context;

    if (comm->failure.status == DDP_OK) {
        ddp_work *work = self->head;
        if (work->is_held) {
            runner_requeue_locked(owner, base);
            return false;
        }
        bool is_new = !self->has_started;
        if (is_new) work->submitted.call.waited = history_seconds_waited_locked(comm);
        failure cause;
        context_unlock(owner);
        engine_step step = advance_head(self, work, may_spin, now, &cause);
        context_lock(owner);
        if (is_new) record_start(self, work, step);
        if (step == STEP_DONE) {
            complete_head(self, DDP_OK);
            return true;
        }
        if (step == STEP_FAILED) queue_fail_all_locked(comm, &cause);
        if (comm->failure.status == DDP_OK) {
            runner_requeue_locked(owner, base);
            return step == STEP_MOVED;
        }
    }
    if (self->has_started) {
        context_unlock(owner);
        self->engine->abandon(self->channel);
        context_lock(owner);
    }
    complete_head(self, comm->failure.status);
    return true;
}

/* Flattened, since calls and their frames are much of the smallest operations' time. */
__attribute__((flatten)) bool queue_submit_and_try_locked(queue *self, ddp_work *work) {
    context *owner = self->comm->context;
    if (owner->busy_runners > 0 || self->comm->times.running > 0) {
        queue_submit_locked(self, work);
        return false;
    }
    work->next = NULL;
    self->head = self->tail = work;
    owner->busy_runners++;
    owner->waiters++;
    self->comm->times.waiters++;
    take_turn_locked(&self->runner, owner->settings.spin > 0, 0);
    owner->waiters--;
    history_count_waiter_locked(self->comm, -1);
    ddp_status status = atomic_load_explicit(&work->status, memory_order_relaxed);
    if (status != DDP_PENDING) progress_hand_over_locked(owner);
    return status == DDP_OK;
}
