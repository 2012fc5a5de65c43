/* The exchange, for every rank but 0. */
#include <errno.h>
#include <math.h>

#include "base/clock.h"
#include "base/status.h"
#include "control/handout.h"
#include "control/porter.h"
#include "control/search.h"

/* How long rank 0 may take to say who is late before it is named itself. */
#define SECONDS_TO_ANSWER 1.0

/* How long a relay may take to welcome a porter before rank 0 is asked in its place. */
#define SECONDS_FOR_RELAY 2.0

typedef enum { SOURCE_NONE, SOURCE_CONNECTING, SOURCE_GREETED, SOURCE_WELCOMED } source_state;

typedef struct {
    const exchange *task;
    const greeting *us;
    waiter *wait;
    connection link; /* to rank 0 */
    arrival news;
    bool has_arrived;
    bool has_network;

    connection source; /* to the porter or, for a porter, to its relay */
    source_state source_state;
    double relay_deadline;
    lobby room; /* a porter's */
    bool throttled;

    int listed;    /* members so far */
    int next_mate; /* the first rank whose memory is still to come, once all are listed */
    bool has_finished;
    double warn_anyway_at; /* infinite until rank 0 is asked who is late */
    double fail_anyway_at; /* infinite until rank 0 is told that time is up */
    bool root_knows;       /* of the failure */
} member;

static bool is_porter(const member *self) { return self->news.porter == self->us->rank; }

static void note_progress(member *self) {
    waiter_renew(self->wait);
    self->fail_anyway_at = INFINITY;
}

/* ---- Arriving ---- */

static int send_arrival(member *self, const fd_list *fds) {
    wire_message message;
    wire_write_arrival(&message, &self->news);
    return connection_send(&self->link, &message, fds);
}

static int send_greeting(member *self, const fd_list *fds) {
    greeting hello = *self->us;
    hello.job = *self->task->ticket;
    return connection_greet(&self->source, self->task->plan->config->token, &hello, fds);
}

static ddp_status send_with_memory(member *self, int (*send_it)(member *, const fd_list *)) {
    fd_list fds = {.count = 1, .fds = {self->task->memory_fd}};
    while (true) {
        int error = send_it(self, &fds);
        /* If the other end has closed the connection, reading will show why. */
        if (!error || error == -EPIPE || error == -ECONNRESET) return DDP_OK;
        /* Descriptors in flight are limited per user, so this passes when others' arrive. */
        if (error != -ETOOMANYREFS || waiter_expired(self->wait)) {
            return status_fail_errno(-error, "Cannot send this rank's memory");
        }
        ddp_status status = waiter_pause(self->wait);
        if (status != DDP_OK) return status;
    }
}

static ddp_status arrive(member *self, int porter) {
    self->has_arrived = true;
    self->news.porter = porter;
    if (porter == 0) return send_with_memory(self, send_arrival);
    send_arrival(self, NULL);
    return DDP_OK;
}

static ddp_status greet_source(member *self) {
    self->source_state = SOURCE_GREETED;
    if (!is_porter(self)) return send_with_memory(self, send_greeting);
    send_greeting(self, NULL);
    return DDP_OK;
}

/* Becomes the porter or greets it. May have to be called again. */
static ddp_status find_porter(member *self) {
    endpoint door = porter_door(*self->task->ticket);
    int result = lobby_listen(&self->room, &door);
    if (result == 0) return arrive(self, self->us->rank);
    if (result == -EADDRINUSE) result = socket_connect(&door);
    if (result == -ECONNREFUSED || result == -EAGAIN) return DDP_OK;
    if (result < 0) return status_fail_errno(-result, "Cannot find the other ranks of this host");
    connection_open(&self->source, result);
    if (socket_peer_is_same_user(result)) return greet_source(self);
    return status_fail(DDP_ERROR_SYSTEM, "Another user's process has taken the socket at which "
                                         "this host's ranks meet. Start the job again.");
}

/* ---- The source ---- */

/* If that was for a rank's death, rank 0 will say so. */
static void lose_source(member *self) {
    if (is_porter(self) && self->source_state != SOURCE_WELCOMED) {
        connection_send_empty(&self->link, WIRE_ENDPOINTS);
    }
    connection_close(&self->source);
    self->source_state = SOURCE_NONE;
    self->relay_deadline = INFINITY;
}

static bool call_relay(member *self) {
    endpoint_list where;
    if (!is_porter(self) || self->source_state != SOURCE_NONE ||
        !wire_read_endpoints(&self->link.message, &where)) {
        return false;
    }
    int fd = socket_connect(where.at);
    connection_open(&self->source, fd < 0 ? -1 : fd);
    self->source_state = SOURCE_CONNECTING;
    self->relay_deadline = clock_now() + (fd < 0 ? 0 : SECONDS_FOR_RELAY);
    return true;
}

static bool take_members(member *self, const connection *from) {
    int size = self->us->size;
    int count =
        wire_read_members(&from->message, self->task->members + self->listed, size - self->listed);
    bool is_last = count > 0 && self->listed + count == size;
    if (is_last && !handout_is_sound(self->task->members, size, self->has_network)) return false;
    self->listed += count;
    if (is_last) {
        self->next_mate = is_porter(self) ? size : handout_next_mate(self->task, self->us->rank, 0);
    }
    return count > 0;
}

static bool take_memories(member *self, connection *from) {
    fd_list *fds = &from->fds;
    if (wire_kind_of(&from->message) != WIRE_MEMORIES || self->listed < self->us->size)
        return false;
    for (int i = 0; i < fds->count; i++) {
        if (self->next_mate == self->us->size) return false;
        self->task->members[self->next_mate].memory_fd = fds->fds[i];
        fds->fds[i] = -1;
        self->next_mate = handout_next_mate(self->task, self->us->rank, self->next_mate + 1);
    }
    return true;
}

static bool take_delivery(member *self, connection *from) {
    if (!take_members(self, from) && !take_memories(self, from)) return false;
    note_progress(self);
    connection_send_empty(from, WIRE_RECEIVED);
    if (self->next_mate == self->us->size && !self->has_finished) {
        self->has_finished = true;
        connection_send_empty(&self->link, WIRE_FINISHED);
    }
    return true;
}

static ddp_status fail_to_receive(int error) {
    return status_fail_errno(-error, "Cannot receive the memory of this host's ranks");
}

static ddp_status hear_source(member *self) {
    connection *source = &self->source;
    if (clock_now() >= self->relay_deadline) lose_source(self);
    if (self->source_state == SOURCE_CONNECTING) {
        if (socket_other_end(source->fd).address.ss_family) return greet_source(self);
        if (socket_error(source->fd)) lose_source(self);
        return DDP_OK;
    }
    if (self->source_state == SOURCE_NONE || !connection_read(source)) return DDP_OK;
    if (connection_error_is_local(source->error)) return fail_to_receive(source->error);

    uint64_t porter = 0;
    if (self->source_state == SOURCE_GREETED &&
        wire_read_number(&source->message, WIRE_WELCOME, &porter) &&
        porter < (uint64_t)self->us->size) {
        self->source_state = SOURCE_WELCOMED;
        self->relay_deadline = INFINITY;
        return self->has_arrived ? DDP_OK : arrive(self, (int)porter);
    }
    if (source->error || !take_delivery(self, source)) lose_source(self);
    return DDP_OK;
}

/* ---- Rank 0 ---- */

static ddp_status open_network(member *self, const network_order *order, bool relays) {
    const settings *config = self->task->plan->config;
    job_member *own = &self->task->members[self->us->rank];
    ddp_status status = network_open(config, &self->news.offer, order, self->task->opener, own);
    if (status != DDP_OK) return status;
    self->has_network = true;
    int port = 0;
    if (relays && is_porter(self)) {
        port = lobby_listen_in_range(&self->room, self->news.offer.routes[0].ours, config->ports);
    }
    wire_message message;
    wire_write_address(&message, own, port > 0 ? port : 0); /* without a port, rank 0 steps in */
    connection_send(&self->link, &message, NULL);
    note_progress(self);
    return DDP_PENDING;
}

/* DDP_PENDING while the join goes on. */
static ddp_status hear_root(member *self) {
    if (!connection_read(&self->link)) return DDP_PENDING;
    const wire_message *message = &self->link.message;
    int error = self->link.error;
    if (connection_error_is_local(error)) return fail_to_receive(error);
    if (error && error != -EPROTO) {
        return status_fail(DDP_ERROR_PEER_LOST,
                           "rank 0 exited while the ranks were joining. Its output has the cause.");
    }

    ddp_status status = DDP_PENDING;
    char late[256];
    network_order order;
    bool relays = false;
    if (wire_read_failure(message, &status)) {
        self->root_knows = true;
    } else if (wire_read_late(message, late, sizeof late)) {
        waiter_warn(self->wait, late);
    } else if (wire_read_network(message, &order, &relays) && !self->has_network &&
               self->listed == 0) {
        status = open_network(self, &order, relays);
    } else if (wire_kind_of(message) == WIRE_DONE && self->has_finished) {
        status = DDP_OK;
    } else if (!call_relay(self) && !take_delivery(self, &self->link)) {
        status = status_fail(DDP_ERROR_MISMATCH, "rank 0 sent a malformed message. Check that all "
                                                 "ranks load the same build of libddp.");
    }
    return status;
}

static ddp_status watch_time(member *self) {
    double now = clock_now();
    if (waiter_warning_due(self->wait) && isinf(self->warn_anyway_at)) {
        connection_send_empty(&self->link, WIRE_WHO_IS_LATE);
        self->warn_anyway_at = now + SECONDS_TO_ANSWER;
    }
    if (now >= self->warn_anyway_at) waiter_warn(self->wait, "rank 0");

    if (waiter_expired(self->wait) && isinf(self->fail_anyway_at)) {
        connection_send_empty(&self->link, WIRE_OUT_OF_TIME);
        self->fail_anyway_at = now + SECONDS_TO_ANSWER;
    }
    if (now < self->fail_anyway_at) return DDP_PENDING;
    return status_fail(DDP_ERROR_TIMEOUT,
                       "Joining timed out after %g s: rank 0 came, but no longer answers. Check "
                       "whether it is stopped; if it is only slow, raise LIBDDP_TIMEOUT.",
                       self->wait->timeout);
}

/* ---- The whole ---- */

static ddp_status take_turn(member *self) {
    bool lacks_porter = !self->has_arrived && self->source_state == SOURCE_NONE;
    ddp_status status = lacks_porter ? find_porter(self) : DDP_OK;
    if (status != DDP_OK) return status;

    short source_event = self->source_state == SOURCE_CONNECTING ? POLLOUT : POLLIN;
    const struct pollfd links[] = {{.fd = self->link.fd, .events = POLLIN},
                                   {.fd = self->source.fd, .events = source_event}};
    double seconds = self->throttled || lacks_porter ? 0.002 : CLOCK_TICK;
    status = lobby_wait(&self->room, self->wait, seconds, links, 2);
    if (status == DDP_OK) status = porter_hear_guests(self->task, &self->room);
    if (status == DDP_OK) status = hear_source(self);
    if (status != DDP_OK) return status;
    status = hear_root(self);
    if (status != DDP_PENDING) return status;
    if (is_porter(self) && self->has_finished) {
        status = handout_send(self->task, &self->room, &self->throttled);
        if (status != DDP_OK) return status;
    }
    return watch_time(self);
}

ddp_status exchange_as_member(const exchange *task) {
    member self = {.task = task,
                   .us = &task->plan->self,
                   .wait = task->wait,
                   .news.host_ranks = task->plan->config->host_ranks,
                   .relay_deadline = INFINITY,
                   .warn_anyway_at = INFINITY,
                   .fail_anyway_at = INFINITY};
    connection_open(&self.source, -1);
    ddp_status status = search_for_root(task->plan, task->wait, &self.link, &self.news.offer);
    if (status != DDP_OK) return status;
    wire_read_number(&self.link.message, WIRE_WELCOME, task->ticket);

    bool is_with_root = self.news.offer.route_count == 0;
    status = lobby_open(&self.room, is_with_root ? 0 : self.us->size, task->plan->config->token,
                        *task->ticket);
    if (status == DDP_OK)
        status = network_complete_offer(task->plan->config, task->opener, &self.news.offer);
    if (status == DDP_OK && is_with_root) status = arrive(&self, 0);
    if (status == DDP_OK) {
        do {
            status = take_turn(&self);
        } while (status == DDP_PENDING);
    }
    if (status != DDP_OK && !self.root_knows) {
        wire_message failure;
        wire_write_failure(&failure, status, status_message());
        connection_send(&self.link, &failure, NULL);
    }
    lobby_close(&self.room);
    connection_close(&self.source);
    connection_close(&self.link);
    return status;
}
