#include "comm/queue.h"

#include "comm/deadline.h"
#include "comm/work.h"

/* Looks at the other ranks this many times, a few microseconds, before the next queue's turn. */
enum { POLLS_PER_TURN = 64 };

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static const engine_functions *engine_of(const ddp_comm *comm) {
    return comm->context->engine->functions;
}

static void leave(queue *self) {
    const failure *cause = &self->comm->failure;
    engine_of(self->comm)->leave(self->channel, self->completed, cause->status ? cause : NULL);
}

void queue_open_locked(queue *self, ddp_comm *comm, channel *connected) {
    self->comm = comm;
    self->channel = connected;
    self->next_in_comm = comm->queues;
    comm->queues = self;
    if (comm->failure.status != DDP_OK) leave(self);
}

void queue_close_locked(queue *self) {
    if (!self->channel) return;
    leave(self);
    engine_of(self->comm)->close(self->channel);
    self->channel = NULL;
    queue **link = &self->comm->queues;
    while (*link != self) link = &(*link)->next_in_comm;
    *link = self->next_in_comm;
}

void queue_fail_all_locked(ddp_comm *comm, const failure *cause) {
    if (comm->failure.status != DDP_OK) return;
    comm->failure = *cause;
    for (queue *each = comm->queues; each; each = each->next_in_comm) leave(each);
}

static void make_runnable(context *owner, queue *self) {
    self->next_runnable = NULL;
    *(owner->runnable ? &owner->runnable_tail->next_runnable : &owner->runnable) = self;
    owner->runnable_tail = self;
    owner->runnable_count++;
}

void queue_submit_locked(queue *self, ddp_work *work) {
    atomic_store_explicit(&work->status, DDP_PENDING, memory_order_relaxed);
    work->next = NULL;
    if (self->head) {
        self->tail->next = work;
    } else {
        self->head = work;
        self->comm->context->busy_queues++;
        make_runnable(self->comm->context, self);
    }
    self->tail = work;
}

static engine_step advance_head(queue *self, ddp_work *work, bool may_spin, double now,
                                failure *cause) {
    const engine_functions *run = engine_of(self->comm);
    bool is_new = !self->has_started;
    if (is_new) {
        run->start(self->channel, &work->call, self->completed + 1);
        self->has_started = true;
        self->has_warned = false;
    }
    engine_step step = run->advance(self->channel, &self->traffic, cause);
    /* The first step only announces the operation, so the turn goes on. */
    bool has_moved = is_new && step == STEP_MOVED;
    if (has_moved) step = run->advance(self->channel, &self->traffic, cause);
    for (int polls = may_spin ? POLLS_PER_TURN : 0; step == STEP_BLOCKED && polls > 0; polls--) {
        relax();
        step = run->advance(self->channel, &self->traffic, cause);
    }
    if (step == STEP_BLOCKED && !has_moved) {
        return now != 0 && deadline_check(self, work, now, cause) ? STEP_FAILED : STEP_BLOCKED;
    }
    deadline_reset(self);
    if (step == STEP_DONE && work->on_success) work->on_success(work);
    return step == STEP_BLOCKED ? STEP_MOVED : step;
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
        make_runnable(comm->context, self);
    } else {
        comm->context->busy_queues--;
    }
    work_complete_locked(work, status, comm->failure.message);
}

bool queue_drive_next_locked(context *owner, bool may_spin, double now) {
    queue *self = owner->runnable;
    owner->runnable = self->next_runnable;
    owner->runnable_count--;
    ddp_comm *comm = self->comm;

    if (comm->failure.status == DDP_OK) {
        ddp_work *work = self->head;
        failure cause;
        context_unlock(owner);
        engine_step step = advance_head(self, work, may_spin, now, &cause);
        context_lock(owner);
        if (step == STEP_DONE) {
            complete_head(self, DDP_OK);
            return true;
        }
        if (step == STEP_FAILED) queue_fail_all_locked(comm, &cause);
        if (comm->failure.status == DDP_OK) {
            make_runnable(owner, self);
            return step == STEP_MOVED;
        }
    }
    if (self->has_started) {
        context_unlock(owner);
        engine_of(comm)->abandon(self->channel);
        context_lock(owner);
    }
    complete_head(self, comm->failure.status);
    return true;
}
