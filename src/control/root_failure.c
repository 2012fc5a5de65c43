#include <errno.h>

#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"
#include "control/root.h"

static uint64_t process_key(const greeting *hello) {
    const int32_t numbers[] = {hello->pid, hello->rank};
    return hash_text(hash_bytes(HASH_START, numbers, sizeof numbers), hello->host);
}

static bool was_told(const root *self, const greeting *hello) {
    uint64_t key = process_key(hello);
    for (int i = 0; i < self->told_count; i++) {
        if (self->told[i] == key) return true;
    }
    return false;
}

static void tell(root *self, const guest *visitor) {
    connection_send(&visitor->link, &self->failure, NULL);
    if (self->told_count < LIMIT_RANKS)
        self->told[self->told_count++] = process_key(&visitor->hello);
}

void root_tell_latecomer(root *self, const guest *visitor) {
    if (was_told(self, &visitor->hello)) {
        connection_send_empty(&visitor->link, WIRE_RETRY); /* it is in its next create */
    } else {
        tell(self, visitor);
    }
}

void root_fail(root *self, ddp_status status) {
    if (self->status != DDP_OK) return;
    self->status = status;
    wire_write_failure(&self->failure, status, status_message());
    for (int rank = 1; rank < self->size; rank++) {
        guest *holder = self->seats[rank].holder;
        if (!holder) continue;
        tell(self, holder);
        root_unseat(self, holder);
    }
}

void root_fail_at(root *self, const greeting *who, ddp_status status) {
    root_fail(self, status_fail(status, "rank %d (%s, pid %d) could not join: %s", who->rank,
                                who->host, who->pid, status_message()));
}

static bool owes_confirmation(const seat *one) {
    return one->holder && one->holder->parcel.is_awaited;
}

/* Ranks that hold up the handout are the reason why the rest are late. */
static bool any_owes_confirmation(const root *self) {
    for (int rank = 1; rank < self->size; rank++) {
        if (owes_confirmation(&self->seats[rank])) return true;
    }
    return false;
}

void root_list_late_ranks(const root *self, char list[RANK_LIST_CAPACITY]) {
    bool late[LIMIT_RANKS] = {false};
    bool is_held_up = any_owes_confirmation(self);
    for (int rank = 1; rank < self->size; rank++) {
        const seat *one = &self->seats[rank];
        late[rank] = is_held_up ? owes_confirmation(one) : one->reached == self->stage;
    }
    list[0] = '\0';
    text_append_ranks(list, RANK_LIST_CAPACITY, late, self->size);
}

void root_fail_out_of_time(root *self, const greeting *whose) {
    if (self->throttled && !any_owes_confirmation(self)) {
        root_fail_at(self, &self->plan->self,
                     status_fail_errno(ETOOMANYREFS, "Cannot send memory"));
        return;
    }
    char late[RANK_LIST_CAPACITY];
    root_list_late_ranks(self, late);
    bool is_open = self->plan->way != MEET_BY_LAUNCHER || self->plan->port_count > 0;
    root_fail(
        self,
        status_fail(
            DDP_ERROR_TIMEOUT,
            "Joining timed out on rank %d: %s of %d %s. Check that every rank "
            "was started, %s%s, and has not failed; if one is only slow, raise "
            "LIBDDP_TIMEOUT.%s",
            whose->rank, late, self->size,
            self->stage == STAGE_ARRIVING ? "never came" : "stopped answering",
            is_open ? "can reach rank 0 through " : "on this host",
            is_open ? self->plan->place : "",
            self->has_missed_token
                ? " A process was turned away, as it did not prove to have this job's LIBDDP_TOKEN."
                : ""));
}
