/* The office's life, and what its links tell it. */
#include "link/post/office.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"
#include "base/status.h"

/* An idle rank answers within a tick, so a live one has taken the last packets by then. */
#define SECONDS_TO_FLUSH (10 * CLOCK_TICK)

void office_unlock(post_office *self) {
    bool has_moved = self->has_moved;
    self->has_moved = false;
    pthread_mutex_unlock(&self->lock);
    if (has_moved) doorbell_ring(self->bell);
}

correspondent *office_contact(post_office *self, int peer) {
    correspondent *other = &self->correspondents[peer];
    if (other->link) return other;
    const job_member *members = self->job->members;
    other->peer = peer;
    other->link =
        members[peer].host_id == members[self->job->rank].host_id ? self->near : self->far;
    list *lists[] = {&other->posted,  &other->unexpected, &other->outbox,   &other->offered,
                     &other->streams, &other->pulls,      &other->fetching, &other->in_busy};
    for (size_t i = 0; i < sizeof lists / sizeof lists[0]; i++) list_init(lists[i]);
    list_append(&self->contacted, &other->in_contacted);
    return other;
}

void office_give_up(post_office *self, correspondent *other, const char *why) {
    if (!other->trouble) other->trouble = why;
    self->has_trouble = true;
}

void office_give_up_for_memory(post_office *self, correspondent *other) {
    office_give_up(self, other, LINK_NO_MEMORY);
    self->has_lacked_memory = true;
}

/* The error may come from the rank that was given up, which does not know why. */
void office_warn_of_shortage(post_office *self) {
    if (!atomic_exchange(&self->has_lacked_memory, false)) return;
    log_write(DDP_LOG_WARNING, "Another rank " LINK_NO_MEMORY);
}

static void dispatch(post_office *self, correspondent *other, const envelope *outside,
                     const packet *arrived) {
    switch (outside->kind) {
    case ENVELOPE_LETTER:
    case ENVELOPE_OFFER:
        receiving_hear_message(self, other, outside, arrived);
        break;
    case ENVELOPE_PART:
    case ENVELOPE_CONFIRM:
        receiving_hear_part(self, other, outside, arrived);
        break;
    case ENVELOPE_ACCEPT:
    case ENVELOPE_DECLINE:
    case ENVELOPE_PULLED:
        sending_hear_answer(self, other, outside);
        break;
    case ENVELOPE_INQUIRY:
        inquiry_answer(self, other->peer, outside);
        break;
    case ENVELOPE_STATE:
        inquiry_hear_state(self, other->peer, outside);
        break;
    case ENVELOPE_LEFT:
    case ENVELOPE_NEWS:
        lines_hear_departure(self, other->peer, outside, arrived);
        break;
    case ENVELOPE_GOODBYE:
        other->has_said_goodbye = true;
        office_give_up(self, other, "has left: it destroyed its communicator");
        break;
    case ENVELOPE_EXITING:
        other->is_exiting = true;
        break;
    case ENVELOPE_PING:
        watch_answer_ping(self, other->peer);
        break;
    case ENVELOPE_PONG:
        watch_hear_pong(other, arrived);
        break;
    case ENVELOPE_OBITUARY:
        watch_hear_obituary(self, outside);
        break;
    case ENVELOPE_CREDIT:
        break;
    default:
        office_give_up(self, other, LINK_MALFORMED);
    }
}

static envelope envelope_of(const packet *arrived) {
    envelope outside = {0};
    if (arrived->head_bytes >= sizeof outside) memcpy(&outside, arrived->head, sizeof outside);
    return outside;
}

static void *find_place(void *user, int peer, const packet *coming) {
    post_office *self = user;
    correspondent *other = office_contact(self, peer);
    const envelope outside = envelope_of(coming);
    return other->trouble ? NULL : receiving_find_place(self, other, &outside, coming);
}

static void on_packet(void *user, int peer, const packet *arrived) {
    post_office *self = user;
    correspondent *other = office_contact(self, peer);
    if (other->trouble) return;
    const envelope outside = envelope_of(arrived);
    other->has_written = true;
    other->owes_answer = false;
    other->silence = 0;
    if (outside.consumed <= other->spent) other->credited = outside.consumed;
    if (other->link == self->far) {
        self->traffic.received += arrived->head_bytes + arrived->body_bytes;
    }
    dispatch(self, other, &outside, arrived);
}

static void on_done(void *user, void *token, bool has_succeeded) {
    request_leave_link(user, token, has_succeeded);
}

static void on_lost(void *user, int peer, link_loss how, const char *why) {
    post_office *self = user;
    correspondent *other = office_contact(self, peer);
    other->is_lost = true;
    other->has_crashed = how == LOSS_ABRUPT && !other->has_said_goodbye && !other->is_exiting;
    self->has_moved = true;
    other->why_lost = strdup(other->trouble ? other->trouble : why);
    LIST_EACH(node, &other->outbox) request_end(self, LIST_OWNER(node, request, node), true);
    LIST_EACH(node, &self->open_lines) requests_fail_with(LIST_OWNER(node, line, in_lines), peer);
}

static const link_events events = {on_packet, find_place, on_done, on_lost};

static void cut_troubled(post_office *self) {
    self->has_trouble = false;
    for (int peer = 0; peer < self->job->size; peer++) {
        correspondent *other = &self->correspondents[peer];
        if (!other->trouble || other->is_lost) continue;
        other->link->functions->cut(other->link, peer, other->trouble);
    }
}

void office_progress(post_office *self) {
    if (self->near->functions->progress(self->near)) self->has_moved = true;
    if (self->far && self->far->functions->progress(self->far)) self->has_moved = true;
    sending_flush(self);
    if (self->has_trouble) cut_troubled(self);
}

bool post_progress(post_office *self) {
    office_lock(self);
    office_progress(self);
    bool has_moved = self->has_moved;
    office_unlock(self);
    return has_moved;
}

void post_serve(post_office *self) {
    for (int turns = 0; turns < 256 && post_progress(self); turns++) {
    }
    if (!self->far) return;
    office_lock(self);
    self->far->functions->probe(self->far, -1);
    office_unlock(self);
}

bool post_arm(post_office *self) {
    office_lock(self);
    office_progress(self);
    bool may_sleep = !self->has_moved && self->near->functions->arm(self->near) &&
                     (!self->far || self->far->functions->arm(self->far));
    office_unlock(self);
    return may_sleep;
}

size_t post_largest_letter(const post_office *self) {
    const transport *link = self->far ? self->far : self->near;
    return size_min(link->packet_limit, size_max(self->window / 4, 256 * KIB));
}

bool post_can_take_back(const post_office *self) {
    return self->far && self->far->functions->take_back;
}

network_traffic post_traffic(post_office *self) {
    office_lock(self);
    network_traffic counted = self->traffic;
    office_unlock(self);
    return counted;
}

ddp_status post_create(const job *joined, transport *near, transport *far, doorbell *bell,
                       const kernel_set *kernels, post_office **created) {
    post_office *self = calloc(1, sizeof *self);
    correspondent *all = calloc((size_t)joined->size, sizeof *all);
    if (!self || !all) {
        free(all);
        free(self);
        return status_fail_errno(ENOMEM, "Cannot create a post office");
    }
    pthread_mutex_init(&self->lock, NULL);
    self->job = joined;
    self->near = near;
    self->far = far;
    self->bell = bell;
    self->kernels = kernels;
    self->correspondents = all;
    self->window = size_max(size_min(8 * MIB / (size_t)joined->size, 4 * MIB), 16 * KIB);
    list_init(&self->contacted);
    list_init(&self->busy);
    list_init(&self->wildcards);
    list_init(&self->open_lines);
    list_init(&self->dormant_lines);
    transport *links[] = {near, far};
    for (int i = 0; i < 2 && links[i]; i++) {
        links[i]->events = &events;
        links[i]->user = self;
    }
    *created = self;
    return DDP_OK;
}

static bool has_all_arrived(transport *link) {
    return !link || !link->functions->has_all_arrived || link->functions->has_all_arrived(link);
}

static void say_last_word(post_office *self, envelope_kind kind) {
    for (int peer = 0; peer < self->job->size; peer++) {
        const correspondent *other = &self->correspondents[peer];
        if (!other->is_written_to || peer == self->job->rank) continue;
        notice_queue(self, peer, (envelope){.kind = kind}, NULL, 0);
    }
    double give_up_at = clock_now() + SECONDS_TO_FLUSH;
    for (sending_flush(self); clock_now() < give_up_at; office_progress(self)) {
        if (list_is_empty(&self->busy) && self->in_link == 0 && has_all_arrived(self->far)) return;
        usleep(100);
    }
}

/* The exiting thread may hold the lock itself, if a signal handler called exit. */
void post_announce_exit(post_office *self) {
    double give_up_at = clock_now() + SECONDS_TO_FLUSH;
    while (pthread_mutex_trylock(&self->lock) != 0) {
        if (clock_now() >= give_up_at) return;
        usleep(10);
    }
    say_last_word(self, ENVELOPE_EXITING);
    office_unlock(self);
}

void post_destroy(post_office *self) {
    say_last_word(self, ENVELOPE_GOODBYE);
    office_warn_of_shortage(self);
    watch_end(self);
    for (int peer = 0; peer < self->job->size; peer++) {
        correspondent *other = &self->correspondents[peer];
        if (!other->link || other->is_lost) continue;
        if (other->in_link == 0 && list_is_empty(&other->outbox)) continue;
        other->link->functions->cut(other->link, peer, "did not take the last packets");
    }
    self->near->functions->destroy(self->near);
    if (self->far) self->far->functions->destroy(self->far);
    for (int peer = 0; peer < self->job->size; peer++) {
        correspondent *other = &self->correspondents[peer];
        if (!other->link) continue;
        LIST_EACH(node, &other->unexpected) pool_give(&self->pool, LIST_OWNER(node, arrival, node));
        free(other->why_lost);
    }
    lines_free(self);
    pool_empty(&self->pool);
    pthread_mutex_destroy(&self->lock);
    free(self->correspondents);
    free(self);
}
