#include "comm/deadline.h"

#include "base/clock.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/text.h"

/* A longer gap between two checks means that this rank was not running either, as when a whole job
 * is suspended. The rest of it is not held against the others. */
#define LONGEST_GAP 1.0

/* Writes such as "barrier #3: rank 1 (node, pid 7) has not arrived". False if all just have. */
static bool describe_late(const queue *blocked, const ddp_work *head, failure *cause) {
    const context *owner = blocked->comm->context;
    bool is_late[LIMIT_HOST_RANKS];
    owner->engine->functions->find_late(blocked->channel, is_late);
    int first = -1;
    int count = 0;
    for (int rank = 0; rank < blocked->comm->size; rank++) {
        if (is_late[rank] && count++ == 0) first = rank;
    }
    if (count == 0) return false;

    failure_begin(cause, DDP_ERROR_TIMEOUT, first, &head->call, blocked->completed + 1);
    if (count > 1) {
        text_append_ranks(cause->message, sizeof cause->message, is_late, blocked->comm->size);
        failure_append(cause, ", the first of them ");
    }
    failure_append_rank(cause, &owner->job, first);
    failure_append(cause, count > 1 ? ", have not arrived" : " has not arrived");
    return true;
}

bool deadline_check(queue *blocked, const ddp_work *head, double now, failure *cause) {
    const context *owner = blocked->comm->context;
    if (blocked->checked_at == 0) blocked->checked_at = now;
    double gap = now - blocked->checked_at;
    if (gap < CLOCK_TICK / 2) return false;
    blocked->checked_at = now;
    blocked->stalled += gap < LONGEST_GAP ? gap : LONGEST_GAP;
    if (owner->engine->functions->inspect(blocked->channel, cause)) return true;

    double timeout = head->timeout > 0 ? head->timeout : owner->settings.timeout;
    if (blocked->stalled >= timeout && describe_late(blocked, head, cause)) {
        failure_append(cause,
                       " within %g s. Look there for a stuck data loader or a skipped call, or "
                       "raise LIBDDP_TIMEOUT.",
                       timeout);
        return true;
    }
    if (blocked->stalled >= owner->settings.late_warning && !blocked->has_warned &&
        describe_late(blocked, head, cause)) {
        blocked->has_warned = true;
        log_write(DDP_LOG_WARNING, "%s after %g s. Rank %d waits for up to %g s.", cause->message,
                  owner->settings.late_warning, blocked->comm->rank, timeout);
    }
    return false;
}
