#include "control/search.h"

#include <errno.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "control/store.h"

/* Functions here return DDP_PENDING for "not this time". */
typedef struct {
    const meeting *plan;
    waiter *wait;
    connection *link;
    greeting self;
    double patience; /* seconds that one try may take; doubles whenever it runs out */
    int error;       /* what ended the last try: a negated errno, -EBUSY after WIRE_RETRY, or 0 */
} search;

static search start_search(const meeting *plan, waiter *wait, connection *link) {
    connection_open(link, -1);
    return (search){.plan = plan, .wait = wait, .link = link, .self = plan->self, .patience = 1};
}

static ddp_status end_try(search *state, int error) {
    state->error = error;
    if (!connection_error_is_local(error)) return DDP_PENDING;
    return status_fail_errno(-error, "Cannot connect to rank 0");
}

static void warn_if_due(const search *state) {
    if (!waiter_warning_due(state->wait) || state->self.rank == 0) return;
    char awaited[sizeof state->plan->place + 32];
    snprintf(awaited, sizeof awaited, "rank 0, through %s,", state->plan->place);
    waiter_warn(state->wait, awaited);
}

/* A listener that is silent may be a stale one, or one of several addresses: try afresh. */
static ddp_status await_event(search *state, short event, double give_up_at) {
    struct pollfd watched = {.fd = state->link->fd, .events = event};
    while (true) {
        ddp_status status = waiter_poll(state->wait, &watched, 1, CLOCK_TICK);
        if (status != DDP_OK || watched.revents) return status;
        warn_if_due(state);
        if (clock_now() >= give_up_at || waiter_expired(state->wait)) break;
    }
    state->patience *= 2;
    return end_try(state, event == POLLOUT ? -ETIMEDOUT : -ENODATA);
}

static ddp_status connect_to(search *state, const endpoint *to) {
    connection_close(state->link);
    int fd = socket_connect(to);
    if (fd < 0) return end_try(state, fd);
    connection_open(state->link, fd);
    if (to->address.ss_family == AF_UNIX) return DDP_OK;
    ddp_status status = await_event(state, POLLOUT, clock_now() + state->patience);
    if (status != DDP_OK) return status;
    int error = socket_error(fd);
    return error ? end_try(state, error) : DDP_OK;
}

/* On DDP_OK the link holds an answer of the expected kind. */
static ddp_status greet(search *state, wire_kind expected) {
    connection *link = state->link;
    wire_message hello;
    wire_write_greeting(&hello, &state->self);
    int error = connection_send(link, &hello, NULL);
    if (error) return end_try(state, error);

    double give_up_at = clock_now() + state->patience;
    ddp_status status = DDP_OK;
    do {
        status = await_event(state, POLLIN, give_up_at);
        if (status != DDP_OK) return status;
    } while (!connection_read(link));
    if (link->error && link->error != -EPROTO) return end_try(state, link->error);

    wire_kind kind = wire_kind_of(&link->message);
    if (kind == expected) return DDP_OK;
    if (kind == WIRE_RETRY) return end_try(state, -EBUSY);
    /* While nothing listens on a local port, TCP can connect a socket to itself. */
    if (kind == WIRE_GREETING) return end_try(state, -ECONNREFUSED);
    if (wire_read_failure(&link->message, &status)) return status;
    return status_fail(DDP_ERROR_SYSTEM,
                       "Cannot join: %s is taken by a program that is not libddp. %s",
                       state->plan->place, state->plan->remedy);
}

static ddp_status try_location(search *state, uint64_t location) {
    endpoint local = endpoint_local(location);
    ddp_status status = connect_to(state, &local);
    /* Either that rank 0 is gone or it is on another host. If it still runs, it will say so. */
    if (status == DDP_PENDING && state->error == -ECONNREFUSED) state->self.unreachable = location;
    if (status != DDP_OK) return status;
    if (!socket_peer_is_same_user(state->link->fd)) {
        return status_fail(DDP_ERROR_SYSTEM,
                           "Cannot join: %s is taken by another user's process. All ranks must "
                           "run as one user. %s",
                           state->plan->place, state->plan->remedy);
    }
    state->self.unreachable = 0;
    return greet(state, WIRE_WELCOME);
}

static ddp_status try_address(search *state) {
    const endpoint_list *endpoints = &state->plan->endpoints;
    for (int i = 0; i < endpoints->count; i++) {
        ddp_status status = connect_to(state, &endpoints->at[i]);
        if (status == DDP_OK) status = greet(state, WIRE_LOCATION);
        uint64_t location = 0;
        if (status == DDP_OK && wire_read_location(&state->link->message, &location)) {
            return try_location(state, location);
        }
        if (status != DDP_OK && (status != DDP_PENDING || state->error == -EBUSY)) return status;
    }
    return DDP_PENDING;
}

static ddp_status try_store(search *state) {
    const ddp_store *store = state->plan->store;
    wire_message message;
    ddp_status status = store_get(store, STORE_LOCATION, 0, &message);
    if (status != DDP_OK) return status;
    uint64_t location = 0;
    if (!wire_read_location(&message, &location)) return end_try(state, 0);

    uint64_t reported = state->self.unreachable;
    status = try_location(state, location);
    if (status != DDP_PENDING || !state->self.unreachable || state->self.rank == 0) return status;
    if (state->self.unreachable != reported) {
        wire_write_greeting(&message, &state->self);
        status = store_put(store, STORE_STRANDED, (uint64_t)state->self.rank, &message);
    } else {
        status = store_get(store, STORE_ANSWER, state->self.nonce, &message);
        if (status == DDP_OK) wire_read_failure(&message, &status);
    }
    return status == DDP_OK ? DDP_PENDING : status;
}

static ddp_status try_once(search *state) {
    if (state->plan->way == MEET_AT_ADDRESS) return try_address(state);
    if (state->plan->way == MEET_IN_STORE) return try_store(state);
    return try_location(state, state->plan->location);
}

static ddp_status fail_not_found(const search *state) {
    char seen[160] = "";
    int error = -state->error;
    if (error == ENODATA || error == EPIPE || error == ECONNRESET) {
        text_append(seen, sizeof seen,
                    " Something listens there but does not answer: rank 0 is stopped, or the "
                    "place is taken by another program.");
    } else if (error && state->plan->way == MEET_AT_ADDRESS) {
        errno = error;
        text_append(seen, sizeof seen, " The address is unreachable: %m.");
    }
    return status_fail(DDP_ERROR_TIMEOUT,
                       "Joining timed out after %g s: rank 0 never came (rank %d of %d looked for "
                       "it through %s).%s Check that rank 0 was started, on this host, and has not "
                       "failed; if it is only slow, raise LIBDDP_TIMEOUT.",
                       state->wait->timeout, state->self.rank, state->self.size, state->plan->place,
                       seen);
}

ddp_status search_for_root(const meeting *plan, waiter *wait, connection *link) {
    search state = start_search(plan, wait, link);
    while (true) {
        ddp_status status = try_once(&state);
        if (status == DDP_OK) return DDP_OK;
        connection_close(link);
        if (status != DDP_PENDING) return status;
        warn_if_due(&state);
        status = waiter_pause(wait);
        if (status != DDP_OK) return status;
        if (waiter_expired(wait)) return fail_not_found(&state);
    }
}

ddp_status search_for_rival(const meeting *plan, waiter *wait, bool *busy) {
    connection link;
    search state = start_search(plan, wait, &link);
    ddp_status status = try_once(&state);
    connection_close(&link);
    *busy = state.error == -EBUSY;
    return status == DDP_PENDING ? DDP_OK : status;
}
