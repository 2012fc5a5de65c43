#include "comm/progress.h"

#include <math.h>
#include <sched.h>

#include "base/clock.h"
#include "comm/callbacks.h"
#include "comm/history.h"
#include "comm/lateness.h"
#include "comm/runner.h"
#include "comm/timeline.h"

/* The progress thread takes its time from the backward pass, so it spins only for long enough to
 * bridge the gap between two chunks. */
#define PROGRESS_THREAD_SPIN 30e-6

/* From here on a spinning thread offers its CPU, which the rank that it awaits may be sharing. */
#define YIELD_AFTER 10e-6

/* Where ranks share CPUs, yielding to each other is several times faster than sleeping and waking.
 * But a thread that computes keeps the CPU for its whole slice, which only a sleeper may cut short.
 * So after a yield that took this long, waiters sleep at once, for many times as long. */
#define SLOW_YIELD 500e-6
#define REST_PER_SLOW_SECOND 50
#define LONGEST_REST 1.0

#define POLL_INTERVAL 50e-6

/* Gives each runnable queue a turn. True if any moved. */
static bool drive_all(context *self, bool may_spin, double now) {
    bool moved = false;
    for (int turns = self->runnable_count; turns > 0 && self->runnable; turns--) {
        moved |= runner_drive_next_locked(self, may_spin, now);
    }
    return moved;
}

/* Lets go of the lock, and keeps the office until return_from_office. NULL if there is none. */
static post_office *go_to_office(context *self) {
    post_office *office = self->is_stopping ? NULL : self->office;
    self->office_users++;
    context_unlock(self);
    return office;
}

static void return_from_office(context *self) {
    context_lock(self);
    self->office_users--;
}

void progress_serve_other_ranks_locked(context *self) {
    char activity[POST_ACTIVITY_BYTES];
    lateness_note_tick_locked(self);
    history_calibrate_locked(&self->history);
    history_describe_activity_locked(&self->history, activity);
    post_office *office = go_to_office(self);
    if (office) post_watch(office, activity);
    if (office) post_serve(office);
    return_from_office(self);
}

static bool arm_links(context *self) {
    post_office *office = go_to_office(self);
    bool may_sleep = !office || post_arm(office);
    return_from_office(self);
    return may_sleep;
}

static void sleep_unless_needed(context *self, const wait_goal *goal, double seconds, double now) {
    uint32_t ticket = doorbell_arm(self->bell);
    bool has_callbacks = false;
    bool moved = drive_all(self, false, now) || !arm_links(self);
    if (goal->awaits_callbacks) has_callbacks = self->callbacks && callbacks_run_here_locked(self);
    if (moved || has_callbacks || goal->is_met_locked(goal->subject)) {
        doorbell_disarm(self->bell);
        return;
    }
    context_unlock(self);
    doorbell_wait(self->bell, ticket, seconds);
    doorbell_disarm(self->bell);
    context_lock(self);
}

static bool is_interrupted(context *self) {
    context_unlock(self);
    bool interrupted = self->interrupted(self->interrupted_user) != 0;
    context_lock(self);
    return interrupted;
}

static double earlier(double a, double b) { return a < b ? a : b; }

/* Returns the time afterwards. */
static double yield_cpu(context *self, double now) {
    context_unlock(self);
    sched_yield();
    double later = clock_now();
    context_lock(self);
    if (later - now >= SLOW_YIELD)
        self->yields_from = later + earlier((later - now) * REST_PER_SLOW_SECOND, LONGEST_REST);
    return later;
}

/* After the last movement a thread spins, or else yields, for that many seconds. Then it sleeps. */
static wait_end drive_until(context *self, const wait_goal *goal, double spin, double yield) {
    /* Most small operations end here, before the clock is first read. */
    drive_all(self, spin > 0, 0);
    if (goal->is_met_locked(goal->subject)) return WAIT_MET;

    double now = clock_now();
    double end = goal->seconds < 0 ? INFINITY : now + goal->seconds;
    double moved_at = now;
    double next_tick = now + CLOCK_TICK;
    for (;;) {
        bool moved = drive_all(self, now - moved_at < spin, now);
        if (goal->awaits_callbacks && callbacks_run_here_locked(self)) {
            moved |= callbacks_run_one_locked(self);
        }
        if (goal->is_met_locked(goal->subject)) return WAIT_MET;
        now = clock_now();
        if (now >= end) return WAIT_EXPIRED;
        if (now >= next_tick) {
            next_tick = now + CLOCK_TICK;
            progress_serve_other_ranks_locked(self);
            if (goal->is_interruptible && self->interrupted && is_interrupted(self)) {
                return WAIT_INTERRUPTED;
            }
        }
        double stays_awake = spin + (now >= self->yields_from ? yield : 0);
        if (moved) {
            moved_at = now;
        } else if (now - moved_at >= stays_awake || !(self->runnable || goal->polls)) {
            double alarm = goal->polls ? earlier(next_tick, now + POLL_INTERVAL) : next_tick;
            sleep_unless_needed(self, goal, earlier(alarm, end) - now, now);
            now = clock_now();
            /* Woken before the alarm, there is something to do, and perhaps more soon after. */
            if (now < alarm) moved_at = now;
        } else if (spin == 0 || now - moved_at >= YIELD_AFTER) {
            now = yield_cpu(self, now);
        }
    }
}

void progress_nudge_locked(context *self) {
    for (int turns = 0; turns < 4 && drive_all(self, false, 0); turns++) continue;
}

void progress_hand_over_locked(context *self) {
    if (self->busy_runners == 0) return;
    if (self->waiters == 0) pthread_cond_signal(&self->progress_needed);
    doorbell_ring(self->bell);
}

wait_end progress_wait_locked(context *self, const wait_goal *goal) {
    if (goal->is_met_locked(goal->subject)) return WAIT_MET;
    self->waiters++;
    wait_end end = drive_until(self, goal, self->settings.spin, self->yield_seconds);
    self->waiters--;
    progress_hand_over_locked(self);
    return end;
}

static bool thread_is_not_needed(const void *subject) {
    const context *self = subject;
    return self->busy_runners == 0 || self->waiters > 0;
}

static void rest(context *self, double *next_tick) {
    if (self->has_unreported_failure && self->waiters == 0) {
        timeline_report_failure_locked(self);
    } else if (self->job.size == 1) {
        pthread_cond_wait(&self->progress_needed, &self->lock);
    } else if (clock_now() >= *next_tick) {
        progress_serve_other_ranks_locked(self);
        *next_tick = clock_now() + CLOCK_TICK;
    } else {
        struct timespec end = clock_to_timespec(*next_tick);
        pthread_cond_timedwait(&self->progress_needed, &self->lock, &end);
    }
}

void progress_serve(context *self) {
    const wait_goal goal = {.is_met_locked = thread_is_not_needed, .subject = self, .seconds = -1};
    double next_tick = 0;
    context_lock(self);
    while (!self->is_stopping) {
        if (thread_is_not_needed(self)) {
            rest(self, &next_tick);
            continue;
        }
        drive_until(self, &goal, earlier(self->settings.spin, PROGRESS_THREAD_SPIN), 0);
        progress_hand_over_locked(self);
    }
    context_unlock(self);
}
