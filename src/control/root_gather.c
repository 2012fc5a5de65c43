#include <string.h>

#include "base/status.h"
#include "control/admission.h"
#include "control/root.h"

/* Porters that get the members from rank 0, or from one other porter. */
enum { RELAY_FAN_OUT = 8 };

void root_unseat(root *self, guest *holder) {
    self->seats[holder->hello.rank].holder = NULL;
    lobby_dismiss(&self->room, holder);
}

static void judge(root *self, const greeting *hello) {
    if (hello->size > self->largest_size) self->largest_size = hello->size;
    ddp_status status = admission_check_fit(self->plan, hello);
    if (status != DDP_OK) root_fail(self, status);
    if (self->status != DDP_OK) return;
    const guest *holder = self->seats[hello->rank].holder;
    if (holder && holder->hello.nonce != hello->nonce) {
        root_fail(self, admission_fail_duplicate(self->plan, &holder->hello, hello));
    }
}

static bool give_seat(root *self, guest *visitor) {
    seat *wanted = &self->seats[visitor->hello.rank];
    if (wanted->reached != STAGE_ARRIVING) return false;
    /* An earlier try, on which the same process gave up. */
    if (wanted->holder) root_unseat(self, wanted->holder);
    wire_message answer;
    wire_write_number(&answer, WIRE_WELCOME, self->plan->self.nonce);
    if (connection_send(&visitor->link, &answer, NULL) != 0) return false;
    visitor->welcomed = true;
    wanted->holder = visitor;
    return true;
}

/* True if the guest stays. */
static bool answer_greeting(root *self, guest *visitor) {
    const greeting *hello = &visitor->hello;
    wire_message answer;
    ddp_status status = admission_check_job(self->plan, hello, visitor->local);
    if (status != DDP_OK) {
        wire_write_refusal(&answer, status, status_message());
        connection_send(&visitor->link, &answer, NULL);
        return false;
    }
    /* Rank 0 calls its own address to look for rivals. */
    if (hello->nonce != self->plan->self.nonce) {
        judge(self, hello);
        if (self->status != DDP_OK) {
            root_tell_latecomer(self, visitor);
            return false;
        }
        if (visitor->local || hello->unreachable == self->plan->location) {
            return give_seat(self, visitor);
        }
    }
    wire_write_number(&answer, WIRE_LOCATION, self->plan->location);
    connection_send(&visitor->link, &answer, NULL);
    return false;
}

void root_hear_stranger(root *self, guest *visitor) {
    self->has_missed_token |= visitor->link.error && visitor->link.trust.is_about_our_job &&
                              visitor->link.trust.state != HANDSHAKE_DONE;
    bool stays = !visitor->link.error &&
                 wire_read_greeting(&visitor->link.message, &visitor->hello) &&
                 answer_greeting(self, visitor);
    if (!stays) lobby_dismiss(&self->room, visitor);
}

bool root_take_arrival(root *self, guest *holder) {
    const greeting *hello = &holder->hello;
    fd_list *fds = &holder->link.fds;
    arrival news;
    if (!wire_read_arrival(&holder->link.message, &news) || news.porter >= self->size ||
        fds->count != holder->local || (news.porter == 0) != holder->local ||
        (news.offer.route_count == 0) != holder->local) {
        return false;
    }
    job_member *entry = &self->task->members[hello->rank];
    entry->pid = hello->pid;
    memcpy(entry->host, hello->host, sizeof entry->host);
    if (holder->local) {
        entry->memory_fd = fds->fds[--fds->count];
    } else {
        endpoint ours = socket_own_end(holder->link.fd);
        news.offer.reached = endpoint_ip(&ours);
    }
    self->offers[hello->rank] = news.offer;
    self->seats[hello->rank].porter = news.porter;
    self->seats[hello->rank].host_ranks = news.host_ranks;
    return true;
}

/* The porters form a tree, so that no rank sends the whole list more than a few times. */
static void choose_relays(root *self) {
    int relay = 0;
    int served = 0;
    for (int rank = 1; rank < self->size; rank++) {
        if (self->seats[rank].porter != rank) continue;
        if (served++ == RELAY_FAN_OUT) {
            do {
                relay++;
            } while (self->seats[relay].porter != relay);
            served = 1;
        }
        self->seats[rank].relay = relay;
        self->seats[relay].relays = true;
    }
}

bool root_form_hosts(root *self) {
    int hosts = 0;
    for (int rank = 0; rank < self->size; rank++) {
        seat *machine = &self->seats[self->seats[rank].porter];
        if (machine->vacant == 0) {
            machine->filling = rank;
            machine->vacant = self->seats[rank].host_ranks;
            hosts++;
        }
        machine->vacant--;
        self->task->members[rank].host_id = machine->filling;
    }
    choose_relays(self);
    return hosts > 1;
}
