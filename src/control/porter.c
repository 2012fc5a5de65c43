#include "control/porter.h"

#include <unistd.h>

#include "base/hash.h"
#include "base/status.h"
#include "control/handout.h"

endpoint porter_door(uint64_t ticket) {
    uid_t user = geteuid();
    return endpoint_local(hash_bytes(ticket, &user, sizeof user));
}

static bool welcome(const exchange *task, guest *visitor) {
    const greeting *us = &task->plan->self;
    greeting *hello = &visitor->hello;
    fd_list *fds = &visitor->link.fds;
    if (!wire_read_greeting(&visitor->link.message, hello) || hello->job != *task->ticket ||
        hello->rank < 0 || hello->rank >= us->size || hello->rank == us->rank ||
        fds->count != visitor->local || task->members[hello->rank].memory_fd >= 0) {
        return false;
    }
    wire_message answer;
    wire_write_number(&answer, WIRE_WELCOME, (uint64_t)us->rank);
    if (connection_send(&visitor->link, &answer, NULL) != 0) return false;
    if (visitor->local) task->members[hello->rank].memory_fd = fds->fds[--fds->count];
    visitor->welcomed = visitor->parcel.is_wanted = true;
    return true;
}

ddp_status porter_hear_guests(const exchange *task, lobby *room) {
    for (int i = 0; i < room->capacity; i++) {
        guest *visitor = room->guests[i];
        if (!visitor || !visitor->ready || !connection_read(&visitor->link)) continue;
        int error = visitor->link.error;
        if (connection_error_is_local(error)) {
            return status_fail_errno(-error, "Cannot receive the memory of this host's ranks");
        }
        bool stays = false;
        if (!error && !visitor->welcomed) {
            stays = welcome(task, visitor);
        } else if (!error && wire_kind_of(&visitor->link.message) == WIRE_RECEIVED) {
            stays = handout_confirm(visitor);
        }
        if (!stays) lobby_dismiss(room, visitor);
    }
    return DDP_OK;
}
