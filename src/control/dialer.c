#include "control/dialer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"

/* After the first answer. A path that is slower by this much is not the one to use. */
#define SECONDS_TO_SETTLE 0.1
#define MOST_SECONDS_BETWEEN_TRIES 0.25
#define MOST_PATIENCE 16.0

static void drop_call(call *gone) {
    if (gone) connection_close(&gone->link);
    free(gone);
}

static call *take_or_make_call(dialer *self, const endpoint *to) {
    for (int i = 0; i < self->count; i++) {
        call *known = self->calls[i];
        if (!known || memcmp(&known->to.address, &to->address, to->length) != 0) continue;
        self->calls[i] = NULL;
        return known;
    }
    call *made = calloc(1, sizeof *made);
    if (!made) return NULL;
    made->to = *to;
    made->patience = 1;
    connection_open(&made->link, -1);
    return made;
}

ddp_status dialer_aim(dialer *self, const endpoint_list *targets) {
    call *kept[IP_MOST_ENDPOINTS];
    int count = 0;
    for (int i = 0; i < targets->count; i++) {
        kept[count] = take_or_make_call(self, &targets->at[i]);
        count += kept[count] != NULL;
    }
    for (int i = 0; i < self->count; i++) drop_call(self->calls[i]);
    for (int i = 0; i < count; i++) self->calls[i] = kept[i];
    self->count = count;
    return count == targets->count ? DDP_OK : status_fail_errno(ENOMEM, "Cannot join");
}

ddp_status dialer_aim_at_address(dialer *self) {
    if (self->location) return DDP_OK; /* the call that was answered must stay */
    const meeting *plan = self->plan;
    ddp_status status = resolver_step(&self->names, plan->address.host);
    endpoint_list targets = {0};
    for (int port = 0; port < plan->port_count; port++) {
        for (int i = 0; i < self->names.found.count; i++) {
            endpoint target = self->names.found.at[i];
            endpoint_set_port(&target, plan->ports[port]);
            endpoint_list_add(&targets, &target);
        }
    }
    return status == DDP_OK ? dialer_aim(self, &targets) : status;
}

static ddp_status end_call(call *ended, int error, const waiter *wait) {
    connection_close(&ended->link);
    ended->state = CALL_IDLE;
    ended->error = error;
    bool was_in_vain = error == -ETIMEDOUT || error == -ENODATA || error == -EADDRINUSE;
    double pause = waiter_interval(wait, MOST_SECONDS_BETWEEN_TRIES);
    ended->due = clock_now() + (error == -EADDRINUSE ? ended->patience / 8 : pause);
    if (was_in_vain && ended->patience < MOST_PATIENCE) ended->patience *= 2;
    if (!connection_error_is_local(error)) return DDP_OK;
    return status_fail_errno(-error, "Cannot connect to rank 0");
}

static ddp_status advance(call *next, call_state state) {
    next->state = state;
    next->due = clock_now() + next->patience;
    return DDP_OK;
}

static ddp_status start_call(call *next, const waiter *wait) {
    int fd = socket_connect(&next->to);
    if (fd < 0) return end_call(next, fd, wait);
    connection_open(&next->link, fd);
    return advance(next, CALL_CONNECTING);
}

static ddp_status greet(const dialer *self, call *next, const greeting *hello, const waiter *wait) {
    greeting probe = *hello;
    probe.unreachable = 0; /* or it would ask for a seat */
    int error = socket_error(next->link.fd);
    if (!error) error = connection_greet(&next->link, self->plan->config->token, &probe, NULL);
    return error ? end_call(next, error, wait) : advance(next, CALL_GREETED);
}

ddp_status dialer_fail_stranger(const meeting *plan) {
    return status_fail(DDP_ERROR_SYSTEM,
                       "Cannot join: %s is taken by a program that is not libddp. %s", plan->place,
                       plan->remedy);
}

ddp_status dialer_fail_other_job(const meeting *plan) {
    return status_fail(DDP_ERROR_SYSTEM,
                       "Cannot join: %s is taken by another job. %s " MEETING_IF_ONE_JOB,
                       plan->place, plan->remedy);
}

static ddp_status hear(dialer *self, call *next, const waiter *wait) {
    connection *link = &next->link;
    if (!connection_read(link)) return DDP_OK;
    if (handshake_is_about_token(link->error)) {
        next->error = HANDSHAKE_WRONG_TOKEN;
        return handshake_fail(link->error, self->plan->place);
    }
    if (link->error == HANDSHAKE_OTHER_JOB) {
        bool is_meant = self->plan->way == MEET_AT_ADDRESS;
        return is_meant ? dialer_fail_other_job(self->plan) : end_call(next, -EADDRINUSE, wait);
    }
    if (link->error && link->error != -EPROTO) return end_call(next, link->error, wait);

    uint64_t location = 0;
    if (wire_read_number(&link->message, WIRE_LOCATION, &location)) {
        if (!self->location) self->settle_at = clock_now() + SECONDS_TO_SETTLE;
        self->location = location;
        next->from = socket_own_end(link->fd);
        connection_close(link);
        return advance(next, CALL_ANSWERED);
    }
    wire_kind kind = wire_kind_of(&link->message);
    if (kind == WIRE_RETRY) return end_call(next, -EBUSY, wait);
    /* While nothing listens on a local port, TCP can connect a socket to itself. */
    if (kind == WIRE_GREETING) return end_call(next, -ECONNREFUSED, wait);
    /* Only an address that the user gave is sure to be meant for this job. */
    if (kind != WIRE_FAILURE && self->plan->way != MEET_AT_ADDRESS) {
        return end_call(next, -EADDRINUSE, wait);
    }
    ddp_status status = DDP_OK;
    return wire_read_failure(&link->message, &status) ? status : dialer_fail_stranger(self->plan);
}

static ddp_status follow_call(dialer *self, call *next, bool is_ready, const greeting *hello,
                              const waiter *wait) {
    bool is_connecting = next->state == CALL_CONNECTING;
    if (is_ready) return is_connecting ? greet(self, next, hello, wait) : hear(self, next, wait);
    if (clock_now() < next->due) return DDP_OK;
    return end_call(next, is_connecting ? -ETIMEDOUT : -ENODATA, wait);
}

ddp_status dialer_step(dialer *self, const greeting *hello, waiter *wait, double seconds) {
    ddp_status status = DDP_OK;
    struct pollfd watched[IP_MOST_ENDPOINTS];
    call *active[IP_MOST_ENDPOINTS];
    size_t count = 0;
    for (int i = 0; i < self->count && status == DDP_OK; i++) {
        call *next = self->calls[i];
        /* Rank 0 may have begun to listen just after this call was refused. */
        bool is_due = self->location ? next->due < self->settle_at : next->due <= clock_now();
        if (next->state == CALL_IDLE && is_due) status = start_call(next, wait);
        if (next->link.fd < 0) continue;
        short events = next->state == CALL_CONNECTING ? POLLOUT : POLLIN;
        watched[count] = (struct pollfd){.fd = next->link.fd, .events = events};
        active[count++] = next;
    }
    bool is_settled = self->location && (count == 0 || clock_now() >= self->settle_at);
    if (status != DDP_OK || is_settled) return status;

    status = waiter_poll(wait, watched, count, seconds);
    for (size_t i = 0; i < count && status == DDP_OK; i++) {
        bool was_answered = self->location != 0;
        status = follow_call(self, active[i], watched[i].revents != 0, hello, wait);
        if (was_answered && active[i]->state == CALL_IDLE) active[i]->due = self->settle_at;
    }
    return status == DDP_OK ? DDP_PENDING : status;
}

bool dialer_has_tried_all(const dialer *self) {
    for (int i = 0; i < self->count; i++) {
        if (!self->calls[i]->error && self->calls[i]->state != CALL_ANSWERED) return false;
    }
    return self->count > 0;
}

bool dialer_has_met(const dialer *self, int error) {
    for (int i = 0; i < self->count; i++) {
        if (self->calls[i]->error == error) return true;
    }
    return false;
}

static int outcome_of(const call *one) {
    if (one->error) return -one->error;
    return one->state == CALL_GREETED ? ENODATA : ETIMEDOUT;
}

static void explain_call(const call *one, char *text, size_t capacity) {
    char name[IP_TEXT_CAPACITY];
    endpoint_describe(&one->to, name);
    int error = outcome_of(one);
    if (error == ENODATA || error == EPIPE || error == ECONNRESET) {
        text_append(text, capacity, " %s does not answer: rank 0 is stopped, or the port is taken.",
                    name);
    } else if (error == EADDRINUSE) {
        text_append(text, capacity, " %s is taken by another job or program.", name);
    } else {
        errno = error;
        text_append(text, capacity, " %s is unreachable: %m.", name);
    }
}

void dialer_explain(const dialer *self, char *text, size_t capacity) {
    enum { MOST_SHOWN = 4 };
    int shown = 0;
    for (int i = 0; i < self->count && shown < MOST_SHOWN; i++) {
        const call *one = self->calls[i];
        bool is_repeat = false;
        for (int j = 0; j < i; j++) {
            is_repeat |= outcome_of(self->calls[j]) == outcome_of(one) &&
                         ip_equal(endpoint_ip(&self->calls[j]->to), endpoint_ip(&one->to));
        }
        if (is_repeat) continue;
        explain_call(one, text, capacity);
        shown++;
    }
}

void dialer_hang_up(dialer *self) {
    while (self->count > 0) drop_call(self->calls[--self->count]);
    self->location = 0;
}

void dialer_close(dialer *self) {
    dialer_hang_up(self);
    resolver_close(&self->names);
}
