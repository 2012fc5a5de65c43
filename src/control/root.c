#include "control/root.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/status.h"
#include "control/handout.h"

/* How long rank 0 stays after a failure, for ranks that have yet to come and hear of it. */
#define SECONDS_TO_LINGER 2.0

/* ---- Messages ---- */

/* False if the rank had no business ending that stage. */
static bool end_stage(root *self, int rank, stage ended) {
    seat *one = &self->seats[rank];
    if (self->stage != ended || one->reached != ended) return false;
    one->reached++;
    self->ahead++;
    if (ended != STAGE_ARRIVING) waiter_renew(self->wait);
    return true;
}

/* False if the message makes no sense here. */
static bool handle_message(root *self, guest *holder, const greeting *who) {
    const wire_message *message = &holder->link.message;
    ddp_status status = DDP_OK;
    char late[RANK_LIST_CAPACITY];
    wire_message answer;
    switch (wire_kind_of(message)) {
    case WIRE_ARRIVAL:
        return end_stage(self, who->rank, STAGE_ARRIVING) && root_take_arrival(self, holder);
    case WIRE_ADDRESS:
        return end_stage(self, who->rank, STAGE_OPENING) &&
               wire_read_address(message, &self->task->members[who->rank],
                                 &self->seats[who->rank].relay_port);
    case WIRE_ENDPOINTS: /* its relay is out of reach */
        holder->parcel.is_wanted = true;
        return self->stage == STAGE_RECEIVING;
    case WIRE_RECEIVED:
        waiter_renew(self->wait);
        return handout_confirm(holder);
    case WIRE_FINISHED:
        return end_stage(self, who->rank, STAGE_RECEIVING);
    case WIRE_WHO_IS_LATE:
        root_list_late_ranks(self, late);
        wire_write_late(&answer, late);
        connection_send(&holder->link, &answer, NULL);
        return true;
    case WIRE_OUT_OF_TIME:
        /* With a message on its way to it, the rank will see progress and go on. */
        if (!holder->parcel.is_awaited) root_fail_out_of_time(self, who);
        return true;
    default:
        if (!wire_read_failure(message, &status)) return false;
        root_fail_at(self, who, status);
        return true;
    }
}

static void hear_rank(root *self, guest *holder) {
    const greeting who = holder->hello; /* a failure frees the guest */
    int error = holder->link.error;
    if (connection_error_is_local(error)) {
        root_fail_at(
            self, &self->plan->self,
            status_fail_errno(-error, "Cannot receive the memory of %d ranks", self->size));
    } else if (error && self->seats[who.rank].reached == STAGE_ARRIVING) {
        root_unseat(self, holder); /* it tired of waiting for the welcome, and will try again */
    } else if (error && error != -EPROTO) {
        root_fail(self, status_fail(DDP_ERROR_PEER_LOST,
                                    "rank %d (%s, pid %d) exited while the ranks were joining. Its "
                                    "output has the cause.",
                                    who.rank, who.host, who.pid));
    } else if (error || !handle_message(self, holder, &who)) {
        root_fail(self, status_fail(DDP_ERROR_MISMATCH,
                                    "rank %d (%s, pid %d) sent a malformed message. Check that all "
                                    "ranks load the same build of libddp.",
                                    who.rank, who.host, who.pid));
    }
}

/* Waits once and deals with what came. Returns only failures of this rank's own. */
static ddp_status serve(root *self) {
    double seconds = self->throttled ? 0.002 : CLOCK_TICK;
    ddp_status status = lobby_wait(&self->room, self->wait, seconds, NULL, 0);
    for (int i = 0; i < self->room.capacity && status == DDP_OK; i++) {
        guest *visitor = self->room.guests[i];
        if (!visitor || !visitor->ready) continue;
        /* A descriptor that does not fit is lost, so strangers must not use up the limit. */
        if (visitor->welcomed && self->stage == STAGE_ARRIVING) lobby_make_room(&self->room);
        if (!connection_read(&visitor->link)) continue;
        if (visitor->welcomed) {
            hear_rank(self, visitor);
        } else {
            root_hear_stranger(self, visitor);
        }
    }
    if (status == DDP_OK && self->stage == STAGE_ARRIVING && self->ahead < self->size) {
        ddp_status verdict = self->status;
        status = place_watch(&self->place, &self->room, self->wait, &verdict);
        if (verdict != DDP_OK) root_fail(self, verdict);
    }
    if (status != DDP_OK) root_fail_at(self, &self->plan->self, status);
    return status;
}

/* ---- Stages ---- */

static void begin_stage(root *self, stage next) {
    self->stage = next;
    self->ahead = 1;
    for (int rank = 1; rank < self->size; rank++) self->seats[rank].reached = next;
    waiter_renew(self->wait);
}

/* If a send below fails, reading will show why. */
static void begin_opening(root *self) {
    begin_stage(self, STAGE_OPENING);
    const exchange *task = self->task;
    network_order order;
    ddp_status status = network_decide(self->plan->config, self->offers, self->size, &order);
    for (int rank = 1; rank < self->size && status == DDP_OK; rank++) {
        wire_message message;
        wire_write_network(&message, &order, self->seats[rank].relays);
        connection_send(&self->seats[rank].holder->link, &message, NULL);
    }
    if (status == DDP_OK) {
        status =
            network_open(self->plan->config, self->offers, &order, task->opener, task->members);
    }
    if (status != DDP_OK) root_fail_at(self, &self->plan->self, status);
    waiter_renew(self->wait);
}

static void begin_receiving(root *self) {
    begin_stage(self, STAGE_RECEIVING);
    for (int rank = 1; rank < self->size; rank++) {
        const seat *one = &self->seats[rank];
        const seat *relay = &self->seats[one->relay];
        if (!relay->relay_port) {
            one->holder->parcel.is_wanted = one->porter == 0 || one->porter == rank;
            continue;
        }
        endpoint_list where = {.count = 1, .at = {socket_other_end(relay->holder->link.fd)}};
        endpoint_set_port(where.at, relay->relay_port);
        wire_message message;
        wire_write_endpoints(&message, &where);
        connection_send(&one->holder->link, &message, NULL);
    }
}

static void go_to_next_stage(root *self) {
    if (self->stage == STAGE_RECEIVING) {
        self->stage = STAGE_DONE;
        for (int rank = 1; rank < self->size; rank++) {
            connection_send_empty(&self->seats[rank].holder->link, WIRE_DONE);
        }
        return;
    }
    /* Before any rank can finish, so that its next create cannot reach this one. */
    lobby_stop_listening(&self->room);
    place_leave(&self->place);
    if (self->stage == STAGE_ARRIVING && root_form_hosts(self)) {
        begin_opening(self);
    } else {
        begin_receiving(self);
    }
}

/* ---- The whole ---- */

static void watch_time(root *self) {
    if (waiter_warning_due(self->wait)) {
        char late[RANK_LIST_CAPACITY];
        root_list_late_ranks(self, late);
        waiter_warn(self->wait, late);
    }
    if (waiter_expired(self->wait)) root_fail_out_of_time(self, &self->plan->self);
}

static void linger(root *self) {
    double leave_at = clock_now() + SECONDS_TO_LINGER;
    while (self->told_count < self->largest_size - 1 && clock_now() < leave_at &&
           !waiter_expired(self->wait) && serve(self) == DDP_OK) {
    }
}

static ddp_status run(root *self) {
    ddp_status own = network_complete_offer(self->plan->config, self->task->opener, self->offers);
    if (own != DDP_OK) root_fail_at(self, &self->plan->self, own);
    while (self->status == DDP_OK) {
        own = serve(self);
        if (self->status == DDP_OK && self->ahead == self->size) go_to_next_stage(self);
        if (self->stage == STAGE_DONE) return DDP_OK;
        if (self->status == DDP_OK && self->stage == STAGE_RECEIVING) {
            own = handout_send(self->task, &self->room, &self->throttled);
            if (own != DDP_OK) root_fail_at(self, &self->plan->self, own);
        }
        if (self->status == DDP_OK) watch_time(self);
    }
    bool hurried = own == DDP_ERROR_INTERRUPTED || self->status == DDP_ERROR_TIMEOUT;
    if (!hurried && self->stage == STAGE_ARRIVING) linger(self);
    wire_read_failure(&self->failure, &self->status); /* lingering may have changed the message */
    return self->status;
}

ddp_status exchange_as_root(const exchange *task) {
    root *self = calloc(1, sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot join");
    self->task = task;
    self->plan = self->place.plan = task->plan;
    self->wait = task->wait;
    self->size = self->largest_size = task->plan->self.size;
    self->ahead = 1;
    self->seats = calloc((size_t)self->size, sizeof *self->seats);
    self->offers = calloc((size_t)self->size, sizeof *self->offers);

    ddp_status status =
        self->seats && self->offers
            ? lobby_open(&self->room, self->size, task->plan->config->token, task->plan->self.job)
            : status_fail_errno(ENOMEM, "Cannot join");
    if (status == DDP_OK) status = place_take(&self->place, &self->room, self->wait);
    if (status == DDP_OK) {
        self->seats[0].host_ranks = task->plan->config->host_ranks;
        *task->ticket = task->plan->self.nonce;
        status = run(self);
    }
    place_leave(&self->place);
    lobby_close(&self->room);
    free(self->seats);
    free(self->offers);
    free(self);
    return status;
}
