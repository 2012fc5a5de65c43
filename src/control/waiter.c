#include "control/waiter.h"

#include <errno.h>
#include <math.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"

#define LONGEST_GAP 1.0

waiter waiter_start(const ddp_comm_options *options, const settings *config) {
    double now = clock_now();
    return (waiter){.started = now,
                    .timeout = config->timeout,
                    .deadline = now + config->timeout,
                    .warn_at = now + config->late_warning,
                    .ask_at = now + CLOCK_TICK,
                    .interrupted = options->interrupted,
                    .interrupted_user = options->interrupted_user};
}

void waiter_renew(waiter *wait) { wait->deadline = clock_now() + wait->timeout; }

/* A poll is due at ask_at. If it is long overdue, this rank was suspended, and perhaps the others.
 */
static double time_suspended(const waiter *wait, double now) {
    return now - wait->ask_at > LONGEST_GAP ? now - wait->ask_at - LONGEST_GAP : 0;
}

bool waiter_expired(const waiter *wait) {
    double now = clock_now();
    return now >= wait->deadline + time_suspended(wait, now);
}

bool waiter_warning_due(const waiter *wait) { return clock_now() >= wait->warn_at; }

void waiter_warn(waiter *wait, const char *awaited) {
    if (!waiter_warning_due(wait)) return;
    wait->warn_at = INFINITY;
    log_write(DDP_LOG_WARNING, "joining: still waiting for %s after %.1f s. The timeout is %g s.",
              awaited, clock_now() - wait->started, wait->timeout);
}

ddp_status waiter_poll(waiter *wait, struct pollfd *watched, size_t count, double seconds) {
    double until_tick = wait->ask_at - clock_now();
    if (seconds > until_tick) seconds = until_tick;
    struct timespec longest = clock_to_timespec(seconds > 0 ? seconds : 0);
    for (size_t i = 0; i < count; i++) watched[i].revents = 0;
    if (ppoll(watched, count, &longest, NULL) < 0 && errno != EINTR) {
        return status_fail_errno(errno, "Cannot wait for the other ranks");
    }

    double now = clock_now();
    if (now < wait->ask_at) return DDP_OK;
    wait->deadline += time_suspended(wait, now);
    wait->ask_at = now + CLOCK_TICK;
    if (!wait->interrupted || !wait->interrupted(wait->interrupted_user)) return DDP_OK;
    return status_fail(DDP_ERROR_INTERRUPTED, "Interrupted while waiting for the other ranks.");
}

double waiter_interval(const waiter *wait, double most) {
    /* In proportion to the time waited: quick for a prompt peer, cheap for a late one. */
    double seconds = 0.0002 + (clock_now() - wait->started) / 16;
    return seconds < most ? seconds : most;
}

ddp_status waiter_pause(waiter *wait) {
    return waiter_poll(wait, NULL, 0, waiter_interval(wait, 0.02));
}
