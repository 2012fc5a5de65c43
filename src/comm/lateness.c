#include "comm/lateness.h"

#include <math.h>

#include "base/clock.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/text.h"

/* Asking opens a connection, and a message has room for only a few states. */
enum { MOST_ASKED = 64, MOST_STATES = 4 };

#define SHORTEST_PAUSE 0.5

typedef struct {
    int rank;
    char activity[POST_ACTIVITY_BYTES];
} answer;

/* Takes the ranks that gave the same answer as the first out of the list. */
static void append_state(failure *cause, answer *first, answer *end, int size) {
    bool is_alike[LIMIT_RANKS] = {false};
    for (answer *each = end - 1; each >= first; each--) {
        if (strcmp(each->activity, first->activity) != 0) continue;
        is_alike[each->rank] = true;
        if (each != first) each->activity[0] = '\0';
    }
    char ranks[96] = "";
    text_append_ranks(ranks, sizeof ranks, is_alike, size);
    failure_append(cause, " R%s: %s.", ranks + 1, first->activity);
}

void lateness_append_activities(failure *cause, const ddp_comm *comm, const bool *is_late) {
    answer answers[MOST_ASKED];
    answer *end = answers;
    for (int rank = 0; rank < comm->size && end < answers + MOST_ASKED; rank++) {
        if (!is_late[rank] || rank == comm->rank) continue;
        end->rank = rank;
        post_ask_activity(comm->context->office, comm->team.job_ranks[rank], end->activity);
        end++;
    }
    int states = 0;
    for (answer *each = answers; each < end && states < MOST_STATES; each++) {
        if (!each->activity[0]) continue;
        append_state(cause, each, end, comm->size);
        states++;
    }
}

void lateness_warn(failure *cause, const ddp_comm *comm, const bool *is_late, double timeout) {
    failure_append(cause, " after %g s.", comm->context->settings.late_warning);
    lateness_append_activities(cause, comm, is_late);
    if (isinf(timeout)) {
        failure_append(cause, " Rank %d waits for as long as that takes.", comm->rank);
    } else {
        failure_append(cause, " Rank %d waits for up to %g s.", comm->rank, timeout);
    }
    log_write(DDP_LOG_WARNING, "%s", cause->message);
}

void lateness_note_tick_locked(context *self) {
    double now = clock_now();
    if (self->served_at != 0 && now - self->served_at >= SHORTEST_PAUSE) {
        self->pause = now - self->served_at;
        self->pause_ended_at = now;
    }
    self->served_at = now;
}

void lateness_append_own_pause_locked(failure *loss, const ddp_comm *comm) {
    context *shared = comm->context;
    if (shared->job.size == 1) return; /* it has no ticks while it is idle */
    lateness_note_tick_locked(shared);
    if (shared->pause < comm->timeout / 2 || clock_now() - shared->pause_ended_at > shared->pause)
        return;
    failure_append(loss,
                   " Just before, rank %d itself did not run for %.1f s (stopped or swapped out), "
                   "so the others may have timed out on it.",
                   comm->rank, shared->pause);
}
