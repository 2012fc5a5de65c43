#include "comm/device/watch.h"

#include "base/clock.h"
#include "base/limits.h"
#include "base/thread.h"
#include "comm/comm.h"
#include "comm/deadline.h"
#include "comm/lateness.h"
#include "comm/mailbag.h"
#include "comm/queue.h"

#define SECONDS_PER_ROUND 0.001

/* It sleeps only after so long without a flight: waking it would cost a launch microseconds. */
#define SECONDS_AWAKE 1.0

#define SECONDS_FOR_A_BETTER_CAUSE 1.0

void watch_complain_locked(const flight *about, ddp_status status) {
    attachment *device = about->device;
    if (device->complaint.status != DDP_OK) return;
    failure_describe_local(&device->complaint, status, &device->comm->team, &about->call,
                           about->call_number);
    device->complaint_due = clock_now() + SECONDS_FOR_A_BETTER_CAUSE;
}

/* A rank that has exited in good order may have done its part, unless NCCL misses it too. */
static bool find_casualty(const flight *oldest, double now, failure *cause) {
    const attachment *device = oldest->device;
    casualty lost = line_find_casualty(device->comm->mail.line);
    bool is_missed = device->complaint.status != DDP_OK || !device->transport;
    if (lost.fate == FATE_ALIVE || (lost.fate == FATE_ENDED && !is_missed)) return false;
    if (now - lost.since < SECONDS_FOR_NEWS_OF_A_LOSS) return false;
    failure_describe_casualty(cause, &device->comm->team, &oldest->call, oldest->call_number,
                              &lost);
    return true;
}

static void describe_overdue(const flight *oldest, failure *cause) {
    const attachment *device = oldest->device;
    const ddp_comm *comm = device->comm;
    failure_begin(cause, DDP_ERROR_TIMEOUT, oldest->peer, &oldest->call, oldest->call_number);
    failure_append(cause, "all of its ranks have called it, but GPU %d of ",
                   gpu_index(device->gpu));
    failure_append_rank(cause, &comm->team, comm->rank);
    failure_append(cause, " has not finished it within %g s.", oldest->timeout);
    bool is_asked[LIMIT_RANKS];
    for (int rank = 0; rank < comm->size; rank++)
        is_asked[rank] = oldest->peer < 0 || rank == oldest->peer;
    lateness_append_activities(cause, comm, is_asked);
    failure_append(cause, " Look for a stuck kernel, for communicators that the ranks use in "
                          "different orders, or for an exchange outside a group; or raise "
                          "LIBDDP_TIMEOUT.");
}

static bool find_trouble(attachment *device, double now, double gap, failure *cause) {
    ddp_comm *comm = device->comm;
    const flight *oldest = LIST_OWNER(device->flights.next, flight, node);
    if (mailbag_find_told_cause(comm, cause) || find_casualty(oldest, now, cause)) return true;

    ddp_status status = device->nccl ? nccl_comm_poll(device->nccl) : DDP_OK;
    if (status != DDP_OK && status != DDP_PENDING) watch_complain_locked(oldest, status);
    if (device->complaint.status != DDP_OK) {
        *cause = device->complaint;
        return now >= device->complaint_due;
    }
    device->stalled = oldest->host_operations > 0 ? 0 : device->stalled + gap;
    if (device->stalled + LATENESS_NOTICE < oldest->timeout) return false;
    describe_overdue(oldest, cause);
    return device->stalled >= oldest->timeout;
}

/* True if it has flights. */
static bool look_after(attachment *device, double now) {
    flights_land_locked(device);
    if (list_is_empty(&device->flights)) {
        device->checked_at = 0;
        return false;
    }
    double gap = deadline_tick(&device->checked_at, now);
    failure cause;
    if (gap > 0 && device->comm->failure.status == DDP_OK && find_trouble(device, now, gap, &cause))
        queue_fail_all_locked(device->comm, &cause);
    return true;
}

static void sleep_locked(context *owner, bool until_woken, double now) {
    device_watch *self = &owner->watch;
    struct timespec end = clock_to_timespec(now + SECONDS_PER_ROUND);
    self->is_asleep = until_woken;
    if (until_woken) {
        pthread_cond_wait(&self->needed, &owner->lock);
    } else {
        pthread_cond_timedwait(&self->needed, &owner->lock, &end);
    }
    self->is_asleep = false;
}

static void *run(void *argument) {
    context *owner = argument;
    device_watch *self = &owner->watch;
    double busy_at = 0;
    double next_tick = 0;
    context_lock(owner);
    while (!owner->is_stopping) {
        double now = clock_now();
        bool has_flights = false;
        LIST_EACH(node, &self->attachments) {
            has_flights |= look_after(LIST_OWNER(node, attachment, in_context), now);
        }
        if (has_flights || self->has_news) busy_at = now;
        self->has_news = false;
        /* Launches leave their signatures for this to pass on, and save waking a thread. */
        if (has_flights && owner->waiters == 0) progress_hand_over_locked(owner);
        if (has_flights && now >= next_tick) {
            next_tick = now + CLOCK_TICK;
            progress_serve_other_ranks_locked(owner);
        } else {
            sleep_locked(owner, now - busy_at > SECONDS_AWAKE, now);
        }
    }
    context_unlock(owner);
    return NULL;
}

ddp_status watch_start_locked(context *owner) {
    device_watch *self = &owner->watch;
    if (self->is_running) return DDP_OK;
    list_init(&self->attachments);
    ddp_status status = thread_start(run, owner, "ddp-gpu-watch", &self->thread);
    self->is_running = status == DDP_OK;
    return status;
}

void watch_stop(context *owner) {
    if (!owner->watch.is_running) return;
    context_lock(owner);
    pthread_cond_signal(&owner->watch.needed);
    context_unlock(owner);
    pthread_join(owner->watch.thread, NULL);
}
