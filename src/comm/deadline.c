#include "comm/deadline.h"

#include "base/clock.h"
#include "base/limits.h"
#include "base/text.h"
#include "comm/comm.h"
#include "comm/lateness.h"

/* A longer gap between two checks means that this rank was not running either, as when a whole job
 * is suspended. The rest of it is not held against the others. */
#define LONGEST_GAP 1.0

/* Writes such as "barrier #3: rank 1 (node, pid 7) has not arrived". False if all just have. */
static bool describe_late(const queue *blocked, const ddp_work *head, bool *is_late,
                          failure *cause) {
    blocked->engine->find_late(blocked->channel, is_late);
    int first = -1;
    int count = 0;
    for (int rank = 0; rank < blocked->comm->size; rank++) {
        if (is_late[rank] && count++ == 0) first = rank;
    }
    if (count == 0) return false;

    failure_begin(cause, DDP_ERROR_TIMEOUT, first, &head->submitted.call, blocked->completed + 1);
    if (count > 1) {
        text_append_ranks(cause->message, sizeof cause->message, is_late, blocked->comm->size);
        failure_append(cause, ", the first of them ");
    }
    failure_append_rank(cause, &blocked->comm->team, first);
    failure_append(cause, count > 1 ? ", have not arrived" : " has not arrived");
    return true;
}

double deadline_tick(double *checked_at, double now) {
    if (*checked_at == 0) *checked_at = now;
    double gap = now - *checked_at;
    if (gap < CLOCK_TICK / 2) return 0;
    *checked_at = now;
    return gap < LONGEST_GAP ? gap : LONGEST_GAP;
}

/* A member that has failed there will never come to the new communicator. */
static bool find_failure_of_origin(const ddp_comm *comm, failure *cause) {
    const failure *found = comm->origin ? comm_find_failure(comm->origin) : NULL;
    if (found) *cause = *found;
    return found != NULL;
}

static bool is_overdue(queue *blocked, const ddp_work *head, failure *cause) {
    const ddp_comm *comm = blocked->comm;
    double timeout = deadline_timeout_of(head);
    double warning = blocked->has_warned ? timeout : comm->context->settings.late_warning;
    if (blocked->stalled + LATENESS_NOTICE < (warning < timeout ? warning : timeout)) return false;
    bool is_late[LIMIT_RANKS];
    if (!describe_late(blocked, head, is_late, cause)) return false;
    if (blocked->stalled >= warning && blocked->stalled < timeout) {
        blocked->has_warned = true;
        lateness_warn(cause, comm, is_late, timeout);
        return false;
    }
    failure_append(cause, " within %g s.", timeout);
    lateness_append_activities(cause, comm, is_late);
    failure_append(
        cause, " Look there for a stuck data loader or a skipped call, or raise LIBDDP_TIMEOUT.");
    return blocked->stalled >= timeout;
}

bool deadline_check(queue *blocked, const ddp_work *head, double now, failure *cause) {
    double gap = deadline_tick(&blocked->checked_at, now);
    if (gap == 0) return false;
    blocked->stalled += gap;
    if (blocked->engine->inspect(blocked->channel, cause)) return true;
    if (find_failure_of_origin(blocked->comm, cause)) return true;

    return is_overdue(blocked, head, cause);
}
