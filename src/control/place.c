#include "control/place.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/status.h"
#include "control/search.h"
#include "control/store.h"

/* A child that has not reached exec yet holds on to the previous join's listener. */
#define SECONDS_FOR_PLACE_TO_CLEAR 1.0

#define SECONDS_BETWEEN_RIVAL_CALLS 1.0

static const ip_address everywhere = {{0}};

/* Other hosts may know this one by an address that it does not resolve the name to. */
static int listen_for_name(place *self, lobby *room) {
    const meeting *plan = self->plan;
    self->may_be_shared = true;
    self->look_at = clock_now() + SECONDS_BETWEEN_RIVAL_CALLS / 2;
    int result = -EADDRINUSE;
    for (int i = 0; i < plan->port_count && result == -EADDRINUSE; i++) {
        if (i > 0) self->look_at = 0;
        result =
            lobby_listen_in_range(room, everywhere, (port_range){plan->ports[i], plan->ports[i]});
    }
    return result;
}

static int listen_on_loopback(lobby *room, int port) {
    endpoint four = endpoint_make((ip_address){{[10] = 0xFF, 0xFF, 127, 0, 0, 1}}, port);
    endpoint six = endpoint_make((ip_address){{[15] = 1}}, port);
    int result = lobby_listen(room, &four);
    /* IPv6 may be switched off. */
    return result >= 0 && lobby_listen(room, &six) == -EADDRINUSE ? -EADDRINUSE : result;
}

/* Negative after a failure: a negated errno. */
static int open_listeners(place *self, lobby *room) {
    const meeting *plan = self->plan;
    endpoint at = endpoint_local(plan->location);
    int result = lobby_listen(room, &at);
    if (result < 0 || plan->port_count == 0) return result;
    if (plan->way != MEET_AT_ADDRESS) return listen_for_name(self, room);
    if (address_is_numeric(plan->address.host, &at)) {
        endpoint_set_port(&at, plan->ports[0]);
        return lobby_listen(room, &at);
    }
    if (address_is_loopback(plan->address.host)) return listen_on_loopback(room, plan->ports[0]);
    return listen_for_name(self, room);
}

static ddp_status fail_to_listen(const meeting *plan, int error) {
    if (error == -EADDRINUSE) {
        return status_fail(DDP_ERROR_SYSTEM,
                           "Rank 0 cannot listen: %s is taken, already in use by another program "
                           "or job. %s",
                           plan->place, plan->remedy);
    }
    if (error == -EADDRNOTAVAIL) {
        return status_fail(DDP_ERROR_SYSTEM,
                           "Rank 0 cannot listen: %s does not belong to its host, %s. Give an "
                           "address of the host that runs rank 0.",
                           plan->place, plan->self.host);
    }
    return status_fail_errno(-error, "Rank 0 cannot listen on %s", plan->place);
}

static ddp_status listen_once_clear(place *self, lobby *room, waiter *wait) {
    double give_up_at = clock_now() + SECONDS_FOR_PLACE_TO_CLEAR;
    while (true) {
        int error = open_listeners(self, room);
        if (error >= 0) return DDP_OK;
        lobby_stop_listening(room);
        bool busy = false;
        bool may_be_rival = error == -EADDRINUSE || error == -EADDRNOTAVAIL;
        if (!may_be_rival || clock_now() >= give_up_at || waiter_expired(wait)) {
            return fail_to_listen(self->plan, error);
        }
        ddp_status status = search_for_rival(self->plan, wait, &busy);
        if (busy) give_up_at = clock_now() + SECONDS_FOR_PLACE_TO_CLEAR;
        if (status == DDP_OK) status = waiter_pause(wait);
        if (status != DDP_OK) return status;
    }
}

/* Returns the last port, or a negated errno. */
static int listen_on_interfaces(const settings *config, const own_addresses *own, lobby *room,
                                endpoint_list *open) {
    /* With a name that is wrong, the other ranks still have to hear of that. */
    bool is_named = own_addresses_families(own, config->interface) != 0;
    int port = is_named ? -EADDRNOTAVAIL : lobby_listen_in_range(room, everywhere, config->ports);
    for (int pass = 0; pass < 2 && open->count == 0; pass++) {
        for (const own_address *next = own->at; next < own->at + own->count; next++) {
            if (ip_is_link_local(next->ip) || ip_is_loopback(next->ip) != (pass == 1)) continue;
            if (is_named && strcmp(next->interface, config->interface) != 0) continue;
            if (is_named) port = lobby_listen_in_range(room, next->ip, config->ports);
            endpoint at = endpoint_make(next->ip, port);
            if (port > 0) endpoint_list_add(open, &at);
        }
    }
    return port;
}

static ddp_status publish_endpoints(place *self, lobby *room) {
    const meeting *plan = self->plan;
    self->is_published = true;
    own_addresses own;
    ddp_status status = own_addresses_read(&own);
    if (status != DDP_OK) return status;
    endpoint_list open = {0};
    int port = listen_on_interfaces(plan->config, &own, room, &open);
    free(own.at);
    if (open.count == 0 && port == -EADDRINUSE) {
        return status_fail(DDP_ERROR_SYSTEM,
                           "Rank 0 cannot listen: every port from %d to %d is taken. Give a wider "
                           "range in LIBDDP_PORTS.",
                           plan->config->ports.first, plan->config->ports.last);
    }
    if (open.count == 0) {
        return status_fail_errno(port < 0 ? -port : ENETDOWN,
                                 "Rank 0 cannot listen for other hosts");
    }
    wire_message message;
    wire_write_endpoints(&message, &open);
    return store_put(plan, STORE_ENDPOINTS, plan->location, &message);
}

ddp_status place_take(place *self, lobby *room, waiter *wait) {
    const meeting *plan = self->plan;
    self->rivals.plan = plan;
    ddp_status status = listen_once_clear(self, room, wait);
    if (status != DDP_OK || plan->way != MEET_IN_STORE) return status;
    bool busy = false;
    status = search_for_rival(plan, wait, &busy);
    if (status != DDP_OK) return status;
    wire_message message;
    wire_write_number(&message, WIRE_LOCATION, plan->location);
    return store_put(plan, STORE_LOCATION, plan->generation, &message);
}

static ddp_status check_still_published(const meeting *plan, ddp_status *verdict) {
    wire_message message;
    ddp_status status = store_get(plan, STORE_LOCATION, plan->generation, &message);
    uint64_t location = 0;
    if (status != DDP_OK || !wire_read_number(&message, WIRE_LOCATION, &location) ||
        location == plan->location) {
        return status;
    }
    *verdict = status_fail(DDP_ERROR_MISMATCH,
                           "Duplicate rank: pid %d on %s and another process both claim to be rank "
                           "0. Give each process a rank of its own. %s",
                           plan->self.pid, plan->self.host, plan->remedy);
    wire_write_failure(&message, *verdict, status_message());
    return store_put(plan, STORE_CALL, location, &message);
}

static ddp_status read_store(place *self, lobby *room, ddp_status *verdict) {
    wire_message message;
    ddp_status status = store_get(self->plan, STORE_CALL, self->plan->location, &message);
    if (status != DDP_OK) return status;
    if (wire_kind_of(&message) != WIRE_INVALID && !self->is_published) {
        status = publish_endpoints(self, room);
    }
    if (status != DDP_OK || *verdict != DDP_OK || wire_read_failure(&message, verdict))
        return status;
    return check_still_published(self->plan, verdict);
}

/* Calls the address as any rank would. That reaches this rank itself, or shows a second rank 0. */
static ddp_status call_rivals(place *self, waiter *wait, ddp_status *verdict) {
    ddp_status status = dialer_aim_at_address(&self->rivals);
    if (status == DDP_OK) status = dialer_step(&self->rivals, &self->plan->self, wait, 0);
    if (status == DDP_ERROR_INTERRUPTED) return status;
    /* Only one that has the token can end this join. */
    if (status == DDP_ERROR_MISMATCH && !dialer_has_met(&self->rivals, HANDSHAKE_WRONG_TOKEN))
        *verdict = status;
    if (status != DDP_PENDING || dialer_has_tried_all(&self->rivals)) {
        dialer_hang_up(&self->rivals);
        self->look_at = clock_now() + SECONDS_BETWEEN_RIVAL_CALLS;
    }
    return DDP_OK;
}

ddp_status place_watch(place *self, lobby *room, waiter *wait, ddp_status *verdict) {
    if (clock_now() < self->look_at) return DDP_OK;
    if (self->plan->way == MEET_IN_STORE) {
        self->look_at = clock_now() + CLOCK_TICK / 2;
        return read_store(self, room, verdict);
    }
    return self->may_be_shared && *verdict == DDP_OK ? call_rivals(self, wait, verdict) : DDP_OK;
}

void place_leave(place *self) { dialer_close(&self->rivals); }
