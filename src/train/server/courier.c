/* The thread that talks to a set's servers. It never takes the context's lock, and never logs. */
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "train/server/worker.h"

enum { MILLISECONDS_BETWEEN_HOST_CHECKS = 250 };

void courier_wake(const worker *self) { eventfd_write(self->wake_fd, 1); }

static bucket **handed(const worker *self, uint64_t number) {
    return &self->handed[number % (uint64_t)self->set->bucket_count];
}

void courier_hand_over(worker *self, bucket *next) {
    *handed(self, self->handed_count) = next;
    self->handed_count++;
    courier_wake(self);
}

static void push(worker *self, const slice *carried) {
    char *data = self->set->data + carried->offset;
    self->moves++;
    if (self->is_byteps && self->source_count == 1) { /* one host's sum is the whole */
        reduce_stats *found = &self->found[carried - self->parts.slices];
        *found = (reduce_stats){0};
        if (mates_add_up(self, carried, found) == 0) memset(data, 0, carried->plan.bytes);
        return;
    }
    double multiplier = mates_add_up(self, carried, NULL);
    self->trips[carried->bucket].unanswered++;
    self->window.in_flight += carried->plan.bytes;
    link_request(&self->links[carried->server],
                 (frame){.kind = FRAME_PUSH,
                         .index = carried->slot,
                         .bytes = multiplier != 0 ? carried->plan.bytes : 0,
                         .multiplier = multiplier},
                 data);
}

/* All sources push in one order, so the earliest slice without an answer always fits the window. */
static void push_what_fits(worker *self) {
    for (; self->pushed_count < self->handed_count; self->pushed_count++, self->next_slice = 0) {
        const int32_t *first =
            &self->parts.first_of_bucket[bucket_index(*handed(self, self->pushed_count))];
        for (; self->next_slice < first[1] - first[0]; self->next_slice++) {
            const slice *next = &self->parts.slices[first[0] + self->next_slice];
            if (slice_carrier(next, self->mate_count) != self->place) continue;
            if (!window_has_room(&self->window, next->plan.bytes)) return;
            push(self, next);
        }
    }
}

static bool note_landings(worker *self) {
    uint64_t count = self->landed_count;
    while (count < self->pushed_count &&
           !self->trips[bucket_index(*handed(self, count))].unanswered)
        count++;
    return atomic_exchange(&self->landed_count, count) != count;
}

static void count_traffic(server_link *each) {
    context *shared = each->owner->set->comm->context;
    if (!each->link.is_tcp) return;
    shared->bytes_to_servers += each->link.sent - each->bytes_counted[0];
    shared->bytes_from_servers += each->link.received - each->bytes_counted[1];
    each->bytes_counted[0] = each->link.sent;
    each->bytes_counted[1] = each->link.received;
}

/* A shared server ends with its rank's set, which is no loss unless more was wanted of it. */
static bool is_lost(const server_link *each) {
    return each->link.error && (!each->is_shared || each->awaited > 0);
}

static void take_turn(worker *self, bool checks_hosts) {
    context *shared = self->set->comm->context;
    bool was_awaiting = self->awaited > 0;
    for (int32_t i = 0; i < self->link_count; i++) {
        if (self->watched[i].revents & ~POLLOUT) link_receive(&self->links[i]);
    }
    window_adapt(&self->window, clock_now());
    push_what_fits(self);
    for (int32_t i = 0; i < self->link_count; i++) {
        server_link *each = &self->links[i];
        bool is_full = (self->watched[i].events & ~self->watched[i].revents) & POLLOUT;
        if (!is_full) stream_flush(&each->link);
        if (checks_hosts) stream_check_host(&each->link, shared->settings.heartbeat);
        if (self->lost_link < 0 && is_lost(each)) self->lost_link = i;
        count_traffic(each);
        link_watch(each, &self->watched[i]);
    }
    if (note_landings(self) || (was_awaiting && self->awaited == 0)) doorbell_ring(shared->bell);
}

static void *run(void *argument) {
    worker *self = argument;
    struct pollfd *wake = &self->watched[self->link_count];
    *wake = (struct pollfd){.fd = self->wake_fd, .events = POLLIN};
    for (double check_at = 0; !self->is_halted;) {
        bool checks_hosts = clock_now() >= check_at;
        if (checks_hosts) check_at = clock_now() + MILLISECONDS_BETWEEN_HOST_CHECKS * 1e-3;
        pthread_mutex_lock(&self->lock);
        take_turn(self, checks_hosts);
        pthread_mutex_unlock(&self->lock);
        poll(self->watched, (nfds_t)self->link_count + 1, MILLISECONDS_BETWEEN_HOST_CHECKS);
        eventfd_t count;
        if (wake->revents) eventfd_read(self->wake_fd, &count);
    }
    return NULL;
}

ddp_status courier_start(worker *self) {
    double round_trip = 0;
    for (int32_t i = 0; i < self->link_count; i++) {
        double seconds = stream_round_trip(&self->links[i].link);
        if (seconds > round_trip) round_trip = seconds;
    }
    /* One stripe on its way up, one on its way down, and one that waits. Mates overlap anyway. */
    size_t stripes = self->mate_count == 1 ? 3 : 2;
    self->window = window_make(stripes * self->parts.stripe_bytes, round_trip);
    ddp_status status = thread_start(run, self, "ddp-courier", &self->courier);
    self->has_courier = status == DDP_OK;
    return status;
}

void courier_halt(worker *self, bool says_goodbye) {
    if (atomic_exchange(&self->is_halted, true)) return;
    if (self->has_courier) {
        courier_wake(self);
        pthread_join(self->courier, NULL);
    }
    pthread_mutex_lock(&self->lock);
    for (server_link *each = self->links; each < self->links + self->link_count; each++) {
        if (says_goodbye) stream_send(&each->link, (frame){.kind = FRAME_GOODBYE}, NULL);
        stream_close(&each->link);
        parcel_release(&each->body);
    }
    pthread_mutex_unlock(&self->lock);
}
