/* Notices ranks that are gone, also when nobody waits for them.
 *
 * Each rank watches the next one of the job, and every rank on another host with which it has had
 * to do. One that is silent is pinged, and if that is not answered, its host is asked. What is
 * found goes to all ranks, as an obituary. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/text.h"
#include "link/post/office.h"

#define SECONDS_TO_MEET 1.0

/* A rank's port may close a moment after its connections. */
#define SECONDS_TO_PROVE_EXIT 1.0

/* At the end of a job all leave at about the same time, and nobody needs to be told. */
#define SECONDS_BEFORE_TELLING_OF_AN_END 1.0

/* Beyond this gap between two rounds this rank was not running, which says nothing of the others.
 */
#define LONGEST_GAP 0.5

enum { MOST_KNOCKS = 16 };

static int next_rank(const post_office *office, int distance) {
    return (office->job->rank + distance) % office->job->size;
}

static bool is_written_off(const post_office *office, int peer) {
    const correspondent *other = &office->correspondents[peer];
    return other->is_lost || other->fate != FATE_ALIVE;
}

/* The first rank from that distance on that is not known to be gone, or -1. */
static int next_living(const post_office *office, int distance) {
    for (; distance < office->job->size; distance++) {
        if (!is_written_off(office, next_rank(office, distance)))
            return next_rank(office, distance);
    }
    return -1;
}

/* ---- Fates ---- */

/* Ranks a power of two ahead pass it on, as they do with the news of a line. */
static void tell_fate(post_office *office, correspondent *other) {
    const envelope outside = {.kind = ENVELOPE_OBITUARY,
                              .rank = other->peer,
                              .tag = other->fate,
                              .key = (uint64_t)other->witness};
    other->is_fate_told = true;
    int last = -1;
    for (int distance = 1; distance < office->job->size; distance *= 2) {
        int peer = next_living(office, distance);
        if (peer >= 0 && peer != last) notice_queue(office, peer, outside, NULL, 0);
        last = peer;
    }
}

static bool learn_fate(post_office *office, correspondent *other, fate found, int witness) {
    if (found <= other->fate) return false;
    other->fate = found;
    other->witness = witness;
    other->fate_at = clock_now();
    other->is_fate_told = false;
    atomic_fetch_add(&office->fates_learnt, 1);
    office->has_moved = true;
    return true;
}

static void find_fate(post_office *office, correspondent *other, fate found) {
    if (learn_fate(office, other, found, office->job->rank) && found != FATE_ENDED) {
        tell_fate(office, other);
    }
}

void watch_hear_obituary(post_office *office, const envelope *outside) {
    int size = office->job->size;
    if (outside->rank < 0 || outside->rank >= size || outside->rank == office->job->rank ||
        outside->tag > FATE_CRASHED || outside->key >= (uint64_t)size) {
        return;
    }
    correspondent *other = office_contact(office, outside->rank);
    if (learn_fate(office, other, (fate)outside->tag, (int)outside->key)) tell_fate(office, other);
}

/* A crash is worse than a cut, and that than a clean end. */
static int severity(fate of_rank) {
    static const int order[] = {[FATE_ENDED] = 1, [FATE_CUT_OFF] = 2, [FATE_CRASHED] = 3};
    return order[of_rank];
}

/* That some outsider cannot reach a member does the team no harm. */
static casualty find_worst(const line *on) {
    casualty worst = {.fate = FATE_ALIVE};
    for (int rank = 0; rank < on->team->size; rank++) {
        const correspondent *other = &on->office->correspondents[on->team->job_ranks[rank]];
        int gain = severity(other->fate) - severity(worst.fate);
        if (other->fate == FATE_ALIVE || gain < 0 || (gain == 0 && other->fate_at >= worst.since))
            continue;
        int witness = team_find(on->team, other->witness);
        if (other->fate == FATE_CUT_OFF && witness < 0) continue;
        worst = (casualty){rank, witness, other->fate, other->fate_at};
    }
    return worst;
}

casualty line_find_casualty(line *self) {
    post_office *office = self->office;
    if (atomic_load(&office->fates_learnt) == 0) return (casualty){.fate = FATE_ALIVE};
    office_lock(office);
    if (self->fates_seen != atomic_load(&office->fates_learnt)) self->casualty = find_worst(self);
    self->fates_seen = atomic_load(&office->fates_learnt);
    casualty worst = self->casualty;
    office_unlock(office);
    return worst;
}

void line_survey(line *self, standing *by_rank) {
    office_lock(self->office);
    for (int rank = 0; rank < self->team->size; rank++) {
        int peer = self->team->job_ranks[rank];
        const correspondent *other = &self->office->correspondents[peer];
        by_rank[rank] = (standing){other->fate, other->is_lost, line_is_gone(self, peer)};
    }
    office_unlock(self->office);
}

/* ---- Pings, which are answered with what the rank is doing ---- */

static void ping(post_office *office, correspondent *other) {
    if (other->pinged_at != 0) return;
    other->pinged_at = clock_now();
    notice_queue(office, other->peer, (envelope){.kind = ENVELOPE_PING}, NULL, 0);
}

void watch_answer_ping(post_office *office, int peer) {
    notice_queue(office, peer, (envelope){.kind = ENVELOPE_PONG}, office->activity,
                 strlen(office->activity) + 1);
}

void watch_hear_pong(correspondent *other, const packet *arrived) {
    other->pinged_at = 0;
    if (!other->activity || arrived->body_bytes == 0) return;
    text_copy_printable(other->activity, size_min(arrived->body_bytes, POST_ACTIVITY_BYTES),
                        arrived->body);
    other->activity_at = clock_now();
}

void post_ask_activity(post_office *self, int peer, char activity[POST_ACTIVITY_BYTES]) {
    double now = clock_now();
    office_lock(self);
    correspondent *other = office_contact(self, peer);
    if (!other->activity) other->activity = calloc(1, POST_ACTIVITY_BYTES);
    const char *known = "";
    if (other->activity && now - other->activity_at < 4 * SECONDS_TO_ANSWER) {
        known = other->activity;
    } else if (other->pinged_at != 0 && now - other->pinged_at > SECONDS_TO_ANSWER) {
        known = "not running (stopped, swapped out or cut off)";
    }
    text_copy(activity, POST_ACTIVITY_BYTES, known);
    ping(self, other);
    sending_flush(self);
    office_unlock(self);
}

/* ---- The rounds ---- */

static void stop_knocking(post_office *office, correspondent *other) {
    office->knocks -= other->knock.is_pending;
    knock_cancel(&other->knock);
}

static knock_result ask_host(post_office *office, correspondent *other) {
    if (other->link == office->near) {
        return office->watch.has_ended(office->watch.user, other->peer) ? KNOCK_REFUSED
                                                                        : KNOCK_ANSWERED;
    }
    if (!other->knock.is_pending && office->knocks == MOST_KNOCKS) return KNOCK_PENDING;
    office->knocks -= other->knock.is_pending;
    knock_result result = knock_try(&other->knock, &office->job->members[other->peer]);
    office->knocks += other->knock.is_pending;
    return result;
}

/* A link also loses ranks that live on, so a loss is no exit until the rank's host says so. */
static void examine_lost(post_office *office, correspondent *other, double gap) {
    double before = other->lost_for;
    other->lost_for += gap;
    bool is_new_second = (int)before != (int)other->lost_for;
    if (is_new_second) stop_knocking(office, other);
    bool asks = before < SECONDS_TO_PROVE_EXIT || is_new_second || other->knock.is_pending;
    if (other->has_said_goodbye || (asks && ask_host(office, other) == KNOCK_REFUSED)) {
        /* Only a rank that has written to this one would have said that it was about to end. */
        find_fate(office, other,
                  other->has_crashed && other->has_written ? FATE_CRASHED : FATE_ENDED);
    } else if (other->lost_for >= SECONDS_TO_PROVE_EXIT) {
        find_fate(office, other, FATE_CUT_OFF);
    }
}

/* If the host's kernel is silent too, all its ranks are out of reach. */
static void give_up_on_silent(post_office *office, correspondent *other) {
    const job_member *members = office->job->members;
    bool is_whole_host = knock_is_possible(&members[other->peer]);
    for (int peer = 0; peer < office->job->size; peer++) {
        if (is_whole_host ? members[peer].host_id != members[other->peer].host_id
                          : peer != other->peer) {
            continue;
        }
        office_give_up(office, office_contact(office, peer), office->why_silent);
        find_fate(office, &office->correspondents[peer], FATE_CUT_OFF);
    }
}

/* After this rank was stopped: another that seems silent may have said why it has left. */
static void catch_up(post_office *office) {
    for (int turns = 0; turns < 256 && office->far->functions->progress(office->far); turns++)
        office->has_moved = true;
}

static void listen_for_heartbeat(post_office *office, correspondent *other, double gap) {
    double limit = office->watch.heartbeat;
    other->silence += gap;
    if (other->silence >= limit / 4) ping(office, other);
    if (other->silence < limit / 2) {
        stop_knocking(office, other);
        return;
    }
    knock_result result = ask_host(office, other);
    if (result == KNOCK_ANSWERED) {
        other->silence = 0; /* stopped, and so late rather than lost */
    } else if (result == KNOCK_REFUSED) {
        office_give_up(office, other, "has exited or was killed");
    } else if (other->silence >= limit) {
        give_up_on_silent(office, other);
    }
}

static void check_on(post_office *office, correspondent *other, double gap, double now) {
    if (other->fate == FATE_ENDED || other->fate == FATE_CRASHED) stop_knocking(office, other);
    if (other->fate == FATE_ENDED && other->is_watched && !other->is_fate_told &&
        now - other->fate_at >= SECONDS_BEFORE_TELLING_OF_AN_END) {
        tell_fate(office, other);
    }
    if (other->is_lost) {
        if (other->fate < FATE_ENDED) examine_lost(office, other, gap);
    } else if (other->link == office->far &&
               (other->has_written || other->is_written_to || !list_is_empty(&other->outbox))) {
        listen_for_heartbeat(office, other, gap);
    }
}

static void watch_next(post_office *office) {
    int peer = next_living(office, 1);
    if (peer < 0) return;
    correspondent *other = office_contact(office, peer);
    if (!other->is_watched) ping(office, other);
    other->is_watched = true;
    other->link->functions->probe(other->link, peer);
}

void post_watch(post_office *self, const char *activity) {
    office_lock(self);
    double now = clock_now();
    double gap = now - self->watched_at < LONGEST_GAP ? now - self->watched_at : LONGEST_GAP;
    text_copy(self->activity, sizeof self->activity, activity);
    if (gap >= CLOCK_TICK / 2) {
        self->watched_at = now;
        if (self->far && gap > 2 * CLOCK_TICK) catch_up(self);
        watch_next(self);
        LIST_EACH(node, &self->contacted) {
            check_on(self, LIST_OWNER(node, correspondent, in_contacted), gap, now);
        }
        office_progress(self);
    }
    office_unlock(self);
    office_warn_of_shortage(self);
}

static bool has_met_both_sides(post_office *self) {
    const correspondent *next = &self->correspondents[next_rank(self, 1)];
    const correspondent *previous = &self->correspondents[next_rank(self, self->job->size - 1)];
    return (next->is_lost || next->pinged_at == 0) &&
           (previous->is_lost ||
            (previous->has_written && previous->is_written_to && list_is_empty(&previous->outbox)));
}

void post_begin_watch(post_office *self, const watch_terms *terms) {
    self->watch = *terms;
    self->watched_at = clock_now();
    text_append(self->why_silent, sizeof self->why_silent,
                "has not answered for %g s: its host is down, or the network to it is cut. If the "
                "network may pause for that long, raise LIBDDP_HEARTBEAT.",
                terms->heartbeat);
    text_copy(self->activity, sizeof self->activity, POST_NO_ACTIVITY);
    for (bool has_met = self->job->size == 1; !has_met;) {
        uint32_t ticket = doorbell_arm(self->bell);
        office_lock(self);
        watch_next(self);
        office_unlock(self);
        bool may_sleep = post_arm(self);
        has_met = has_met_both_sides(self) || clock_now() >= self->watched_at + SECONDS_TO_MEET;
        if (may_sleep && !has_met) doorbell_wait(self->bell, ticket, CLOCK_TICK);
        doorbell_disarm(self->bell);
    }
}

void watch_end(post_office *office) {
    LIST_EACH(node, &office->contacted) {
        correspondent *other = LIST_OWNER(node, correspondent, in_contacted);
        stop_knocking(office, other);
        free(other->activity);
    }
}
