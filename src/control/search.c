#include "control/search.h"

#include <errno.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "control/dialer.h"
#include "control/store.h"

/* Functions here return DDP_PENDING for "not this time". */
typedef struct {
    const meeting *plan;
    waiter *wait;
    connection *link;
    greeting self;
    double patience; /* seconds that one try may take; doubles whenever it runs out */
    int error;       /* what ended the last try: a negated errno, -EBUSY after WIRE_RETRY, or 0 */
    dialer calls;
    uint64_t stranded_from; /* the location for which the store was told so */
    network_offer offer;
} search;

static search start_search(const meeting *plan, waiter *wait, connection *link) {
    connection_open(link, -1);
    return (search){.plan = plan,
                    .wait = wait,
                    .link = link,
                    .self = plan->self,
                    .patience = 1,
                    .calls = {.plan = plan}};
}

static ddp_status end_try(search *state, int error) {
    state->error = error;
    if (!connection_error_is_local(error)) return DDP_PENDING;
    return status_fail_errno(-error, "Cannot connect to rank 0");
}

static bool lacks_name(const search *state) {
    return state->plan->port_count > 0 && state->calls.names.found.count == 0;
}

static void warn_if_due(const search *state) {
    if (!waiter_warning_due(state->wait) || state->self.rank == 0) return;
    char awaited[sizeof state->plan->place + 32];
    if (lacks_name(state)) {
        snprintf(awaited, sizeof awaited, "the name \"%s\" to resolve", state->plan->address.host);
    } else {
        snprintf(awaited, sizeof awaited, "rank 0, through %s,", state->plan->place);
    }
    waiter_warn(state->wait, awaited);
}

/* A listener that is silent may be a stale one: try afresh. */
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

/* On DDP_OK the link holds the welcome. */
static ddp_status ask_for_seat(search *state) {
    connection *link = state->link;
    const meeting *plan = state->plan;
    int error = connection_greet(link, plan->config->token, &state->self, NULL);
    if (error) return end_try(state, error);

    double give_up_at = clock_now() + state->patience;
    ddp_status status = DDP_OK;
    do {
        status = await_event(state, POLLIN, give_up_at);
        if (status != DDP_OK) return status;
    } while (!connection_read(link));
    if (handshake_is_about_token(link->error)) return handshake_fail(link->error, plan->place);
    bool is_other_job = link->error == HANDSHAKE_OTHER_JOB;
    if (link->error && link->error != -EPROTO && !is_other_job) return end_try(state, link->error);

    wire_kind kind = wire_kind_of(&link->message);
    if (kind == WIRE_WELCOME) return DDP_OK;
    if (kind == WIRE_RETRY) return end_try(state, -EBUSY);
    /* Over TCP, the rank 0 that answered the call has left, and another has its port. */
    if (state->self.unreachable && kind != WIRE_FAILURE) return end_try(state, -ECONNREFUSED);
    if (is_other_job) return dialer_fail_other_job(plan);
    return wire_read_failure(&link->message, &status) ? status : dialer_fail_stranger(plan);
}

/* Sets self.unreachable if that rank 0 is gone, or cannot be passed descriptors. */
static ddp_status try_location(search *state, uint64_t location) {
    const meeting *plan = state->plan;
    endpoint local = endpoint_local(location);
    state->self.unreachable = 0;
    ddp_status status = connect_to(state, &local);
    if (status == DDP_PENDING && state->error == -ECONNREFUSED) state->self.unreachable = location;
    if (status != DDP_OK) return status;
    if (socket_peer_is_same_user(state->link->fd)) return ask_for_seat(state);
    if (plan->way == MEET_BY_LAUNCHER && location == plan->location) {
        return status_fail(DDP_ERROR_SYSTEM,
                           "Cannot join: %s is taken by another user's process. %s", plan->place,
                           plan->remedy);
    }
    state->self.unreachable = location;
    return end_try(state, -ECONNREFUSED);
}

static ddp_status try_from_afar(search *state) {
    const call *first = NULL;
    network_offer offer = {0};
    for (int i = 0; i < state->calls.count && offer.route_count < NETWORK_MOST_ROUTES; i++) {
        const call *next = state->calls.calls[i];
        if (next->state != CALL_ANSWERED) continue;
        if (!first) first = next;
        offer.routes[offer.route_count++] =
            (route){.theirs = endpoint_ip(&next->to), .ours = endpoint_ip(&next->from)};
    }
    ddp_status status = first ? connect_to(state, &first->to) : DDP_PENDING;
    if (status == DDP_OK) status = ask_for_seat(state);
    if (status == DDP_OK) state->offer = offer;
    return status;
}

/* Takes the calls one step further, which is also the pause between two tries. */
static ddp_status try_calls(search *state) {
    dialer *calls = &state->calls;
    ddp_status status =
        dialer_step(calls, &state->self, state->wait, waiter_interval(state->wait, 0.02));
    if (status != DDP_OK) return status;
    status = try_location(state, calls->location);
    if (status == DDP_PENDING && state->self.unreachable) status = try_from_afar(state);
    dialer_hang_up(calls);
    if (status != DDP_PENDING) return status;
    status = waiter_pause(state->wait);
    return status == DDP_OK ? DDP_PENDING : status;
}

static ddp_status aim_at_published(search *state) {
    const meeting *plan = state->plan;
    uint64_t location = state->self.unreachable;
    wire_message message;
    if (location != state->stranded_from) {
        state->stranded_from = location;
        dialer_hang_up(&state->calls);
        wire_write_empty(&message, WIRE_GREETING);
        ddp_status status = store_put(plan, STORE_CALL, location, &message);
        if (status != DDP_OK) return status;
    }
    if (state->calls.count > 0) return DDP_OK;
    endpoint_list targets;
    ddp_status status = store_get(plan, STORE_ENDPOINTS, location, &message);
    if (status != DDP_OK || !wire_read_endpoints(&message, &targets)) return status;
    return dialer_aim(&state->calls, &targets);
}

static ddp_status try_store(search *state) {
    wire_message message;
    ddp_status status = store_get(state->plan, STORE_LOCATION, state->plan->generation, &message);
    if (status != DDP_OK) return status;
    uint64_t location = 0;
    if (!wire_read_number(&message, WIRE_LOCATION, &location)) return end_try(state, 0);
    state->self.job = location;
    status = try_location(state, location);
    if (status != DDP_PENDING || !state->self.unreachable || state->self.rank == 0) return status;
    status = aim_at_published(state);
    return status == DDP_OK ? DDP_PENDING : status;
}

static ddp_status try_once(search *state) {
    const meeting *plan = state->plan;
    ddp_status status = DDP_PENDING;
    if (plan->way == MEET_IN_STORE) status = try_store(state);
    if (plan->way == MEET_BY_LAUNCHER) status = try_location(state, plan->location);
    if (status != DDP_PENDING) return status;
    connection_close(state->link);
    status = plan->port_count > 0 ? dialer_aim_at_address(&state->calls) : DDP_OK;
    return status == DDP_OK ? try_calls(state) : status;
}

static ddp_status fail_not_found(const search *state) {
    const meeting *plan = state->plan;
    if (lacks_name(state)) {
        return resolver_fail(&state->calls.names, plan->address.host, state->wait->timeout);
    }
    char seen[448] = "";
    int error = -state->error;
    if (error == ENODATA || error == EPIPE || error == ECONNRESET) {
        text_append(seen, sizeof seen,
                    " Something listens there but does not answer: rank 0 is stopped, or the "
                    "place is taken by another program.");
    } else {
        dialer_explain(&state->calls, seen, sizeof seen);
    }
    bool looked_afar = plan->way != MEET_BY_LAUNCHER || plan->port_count > 0;
    return status_fail(DDP_ERROR_TIMEOUT,
                       "Joining timed out after %g s: rank 0 never came (rank %d of %d looked for "
                       "it through %s).%s Check that rank 0 was started%s, and has not failed; if "
                       "it is only slow, raise LIBDDP_TIMEOUT.",
                       state->wait->timeout, state->self.rank, state->self.size, plan->place, seen,
                       looked_afar ? " and can be reached" : ", on this host");
}

ddp_status search_for_root(const meeting *plan, waiter *wait, connection *link,
                           network_offer *offer) {
    search state = start_search(plan, wait, link);
    ddp_status status = DDP_PENDING;
    while (status == DDP_PENDING) {
        status = try_once(&state);
        if (status != DDP_OK) connection_close(link);
        if (status != DDP_PENDING) break;
        warn_if_due(&state);
        if (waiter_expired(wait)) status = fail_not_found(&state);
    }
    *offer = state.offer;
    dialer_close(&state.calls);
    return status;
}

ddp_status search_for_rival(const meeting *plan, waiter *wait, bool *busy) {
    connection link;
    search state = start_search(plan, wait, &link);
    ddp_status status = DDP_PENDING;
    if (plan->way == MEET_IN_STORE) status = try_store(&state);
    if (plan->way == MEET_BY_LAUNCHER) status = try_location(&state, plan->location);
    double give_up_at = clock_now() + state.patience;
    while (plan->way == MEET_AT_ADDRESS && status == DDP_PENDING && clock_now() < give_up_at &&
           !dialer_has_tried_all(&state.calls) && !waiter_expired(wait)) {
        status = try_once(&state);
    }
    *busy = state.error == -EBUSY || dialer_has_met(&state.calls, -EBUSY);
    connection_close(&link);
    dialer_close(&state.calls);
    return status == DDP_PENDING ? DDP_OK : status;
}
