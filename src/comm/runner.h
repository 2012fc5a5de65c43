/* The context's list of queues and mailbags that have work. */
#ifndef DDP_COMM_RUNNER_H
#define DDP_COMM_RUNNER_H

#include "comm/types.h"

/* A turn looks at the other ranks this many times, a few microseconds, before the next begins. */
enum { POLLS_PER_TURN = 64 };

static inline void runner_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* After a turn that leaves work. */
static inline void runner_requeue_locked(context *owner, runner *self) {
    self->next = NULL;
    *(owner->runnable ? &owner->runnable_tail->next : &owner->runnable) = self;
    owner->runnable_tail = self;
    owner->runnable_count++;
}

/* After a turn that leaves none. */
static inline void runner_rest_locked(context *owner) { owner->busy_runners--; }

/* For one that had no work. */
static inline void runner_wake_locked(context *owner, runner *self) {
    owner->busy_runners++;
    runner_requeue_locked(owner, self);
}

/* Gives the first a turn. */
static inline bool runner_drive_next_locked(context *owner, bool may_spin, double now) {
    runner *first = owner->runnable;
    owner->runnable = first->next;
    owner->runnable_count--;
    return first->take_turn_locked(first, may_spin, now);
}

#endif
