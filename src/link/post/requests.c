/* The life of a send, a receive or a notice. */
#include "link/post/office.h"

static void fail_batch(batch *follower, int rank) {
    int none = 0;
    atomic_compare_exchange_strong(&follower->failed_for, &none, rank + 1);
}

/* The batch may be gone afterwards. */
static void count_down(line *on, batch *follower) {
    on->office->has_moved = true;
    bool is_reported = follower->is_reported;
    if (atomic_fetch_sub(&follower->pending, 1) != 1 || !is_reported) return;
    follower->next_finished = NULL;
    if (atomic_load(&on->finished)) {
        on->last_finished->next_finished = follower;
    } else {
        atomic_store(&on->finished, follower);
    }
    on->last_finished = follower;
}

batch *line_take_finished(line *self) {
    if (!atomic_load(&self->finished)) return NULL;
    office_lock(self->office);
    batch *first = atomic_exchange(&self->finished, NULL);
    office_unlock(self->office);
    return first;
}

request *request_begin(line *on, batch *follower, request_role role, int rank) {
    atomic_fetch_add(&follower->pending, 1);
    request *self = on->own_unserved ? NULL : pool_take(&on->office->pool, sizeof *self);
    if (!self) {
        fail_batch(follower, on->team->rank);
        count_down(on, follower);
        return NULL;
    }
    *self = (request){.role = role,
                      .line = on,
                      .follower = follower,
                      .rank = rank,
                      .peer = rank < 0 ? -1 : on->team->job_ranks[rank],
                      .blamed = BLAME_UNKNOWN};
    list_init(&self->node);
    list_append(&on->requests, &self->in_line);
    return self;
}

void request_moved(post_office *office, request *self) {
    office->has_moved = true;
    if (self->follower) atomic_fetch_add_explicit(&self->follower->moves, 1, memory_order_relaxed);
}

void request_end(post_office *office, request *self, bool has_failed) {
    list_remove(&self->node);
    self->is_ended = true;
    self->has_failed |= has_failed;
    if (self->in_link > 0) return;

    if (self->exposure) {
        transport *link = office->correspondents[self->peer].link;
        link->functions->conceal(link, self->exposure);
    }
    if (self->line) {
        list_remove(&self->in_line);
        request_moved(office, self);
        if (self->has_failed) {
            fail_batch(self->follower, self->rank < 0 ? self->line->team->rank : self->rank);
        }
        count_down(self->line, self->follower);
    }
    pool_give(&office->pool, self->owned);
    pool_give(&office->pool, self);
}

void request_leave_link(post_office *office, request *self, bool has_succeeded) {
    self->in_link--;
    office->correspondents[self->peer].in_link--;
    office->in_link--;
    request_moved(office, self);
    /* A rank may take a last packet and say goodbye before its link reports the packet as sent. */
    has_succeeded |= self->is_ended && office->correspondents[self->peer].has_said_goodbye;
    if (self->is_ended || !has_succeeded) {
        request_end(office, self, !has_succeeded);
    } else if (self->role == ROLE_RECEIVE) {
        receiving_end_pull(office, self);
    }
}

static bool all_others_are_gone(const line *on) {
    for (int rank = 0; rank < on->team->size; rank++) {
        if (rank != on->team->rank && !line_is_gone(on, on->team->job_ranks[rank])) return false;
    }
    return true;
}

void requests_fail_with(line *on, int peer) {
    int rank = list_is_empty(&on->requests) ? -1 : team_find(on->team, peer);
    if (rank < 0) return;
    /* A receive from any rank goes on while a sender is left, unless one is known to have crashed.
     */
    bool ends_wildcards = on->office->correspondents[peer].has_crashed || all_others_are_gone(on);
    LIST_EACH(node, &on->requests) {
        request *each = LIST_OWNER(node, request, in_line);
        if (each->is_ended || (each->peer != peer && !(each->peer < 0 && ends_wildcards))) continue;
        each->rank = rank;
        request_end(on->office, each, true);
    }
}

request *request_find(list *queue, uint64_t key) {
    LIST_EACH(node, queue) {
        request *each = LIST_OWNER(node, request, node);
        if (each->outside.key == key) return each;
    }
    return NULL;
}
