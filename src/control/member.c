/* The exchange, for every rank but 0. */
#include <errno.h>
#include <math.h>

#include "base/clock.h"
#include "base/status.h"
#include "control/exchange.h"
#include "control/search.h"

/* How long rank 0 may take to say who is late before it is named itself. */
#define SECONDS_TO_ANSWER 1.0

typedef struct {
    const meeting *plan;
    waiter *wait;
    job_member *members;
    connection link;
    int received;          /* descriptors so far */
    double warn_anyway_at; /* infinite until rank 0 is asked who is late */
    double fail_anyway_at; /* infinite until rank 0 is told that time is up */
    bool root_knows;       /* of the failure */
} member;

static ddp_status send_memory(member *self, int memory_fd) {
    wire_message message;
    wire_write_empty(&message, WIRE_MEMORY);
    fd_list fds = {.count = 1, .fds = {memory_fd}};
    while (true) {
        int error = connection_send(&self->link, &message, &fds);
        /* If rank 0 has closed the connection, reading will show why. */
        if (!error || error == -EPIPE || error == -ECONNRESET) return DDP_OK;
        /* Descriptors in flight are limited per user, so this passes when others' arrive. */
        if (error != -ETOOMANYREFS || waiter_expired(self->wait)) {
            return status_fail_errno(-error, "Cannot send this rank's memory to rank 0");
        }
        ddp_status status = waiter_pause(self->wait);
        if (status != DDP_OK) return status;
    }
}

static bool take_members(member *self) {
    const greeting *us = &self->plan->self;
    fd_list *fds = &self->link.fds;
    job_member batch[SOCKET_MOST_FDS];
    if (fds->count == 0 || fds->count > us->size - 1 - self->received ||
        !wire_read_members(&self->link.message, batch, fds->count)) {
        return false;
    }
    for (int i = 0; i < fds->count; i++) {
        batch[i].memory_fd = fds->fds[i];
        self->members[exchange_nth_other(us->rank, self->received++)] = batch[i];
    }
    fds->count = 0;
    waiter_renew(self->wait);
    self->fail_anyway_at = INFINITY;
    connection_send_empty(&self->link, WIRE_RECEIVED);
    return true;
}

/* DDP_PENDING while the join goes on. */
static ddp_status handle_message(member *self) {
    const wire_message *message = &self->link.message;
    int error = self->link.error;
    if (connection_error_is_local(error)) {
        return status_fail_errno(-error, "Cannot receive the memory of %d ranks",
                                 self->plan->self.size);
    }
    if (error && error != -EPROTO) {
        return status_fail(DDP_ERROR_PEER_LOST,
                           "rank 0 exited while the ranks were joining. Its output has the cause.");
    }

    ddp_status status = DDP_PENDING;
    char late[256];
    if (wire_read_failure(message, &status)) {
        self->root_knows = true;
    } else if (wire_read_late(message, late, sizeof late)) {
        waiter_warn(self->wait, late);
    } else if (wire_kind_of(message) == WIRE_DONE && self->received == self->plan->self.size - 1) {
        status = DDP_OK;
    } else if (!take_members(self)) {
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

ddp_status exchange_as_member(const meeting *plan, waiter *wait, int memory_fd,
                              job_member *members) {
    member self = {.plan = plan,
                   .wait = wait,
                   .members = members,
                   .warn_anyway_at = INFINITY,
                   .fail_anyway_at = INFINITY};
    ddp_status status = search_for_root(plan, wait, &self.link);
    if (status != DDP_OK) return status;

    status = send_memory(&self, memory_fd);
    if (status == DDP_OK) {
        do {
            status = connection_await(&self.link, wait);
            if (status == DDP_OK) status = handle_message(&self);
            if (status == DDP_PENDING) status = watch_time(&self);
        } while (status == DDP_PENDING);
    }
    if (status != DDP_OK && !self.root_knows) {
        wire_message failure;
        wire_write_failure(&failure, status, status_message());
        connection_send(&self.link, &failure, NULL);
    }
    connection_close(&self.link);
    return status;
}
