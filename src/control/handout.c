#include "control/handout.h"

#include <errno.h>
#include <sys/resource.h>

#include "base/limits.h"
#include "base/status.h"

/* The kernel caps a user's descriptors in flight at the limit on open files; leave others some. */
static int most_in_flight(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return SOCKET_MOST_FDS;
    return limit.rlim_cur < 4096 ? (int)limit.rlim_cur / 4 + 1 : 1024;
}

bool handout_is_sound(const job_member *members, int size, bool has_network) {
    uint16_t ranks_on[LIMIT_RANKS] = {0};
    for (int rank = 0; rank < size; rank++) {
        int32_t host_id = members[rank].host_id;
        if (host_id > rank || members[host_id].host_id != host_id ||
            ++ranks_on[host_id] > LIMIT_HOST_RANKS)
            return false;
        if (has_network ? !members[rank].address : host_id != 0) return false;
    }
    return true;
}

int handout_next_mate(const exchange *task, int rank, int first) {
    int32_t host_id = task->members[rank].host_id;
    int mate = first;
    while (mate < task->plan->self.size &&
           (mate == rank || task->members[mate].host_id != host_id)) {
        mate++;
    }
    return mate;
}

/* Both return 0 or a negated errno. */
static int send_members(const exchange *task, guest *receiver) {
    delivery *parcel = &receiver->parcel;
    wire_message message;
    parcel->listed += wire_write_members(&message, task->members + parcel->listed,
                                         task->plan->self.size - parcel->listed);
    parcel->is_awaited = true;
    return connection_send(&receiver->link, &message, NULL);
}

static int send_memories(const exchange *task, guest *receiver) {
    const greeting *us = &task->plan->self;
    delivery *parcel = &receiver->parcel;
    fd_list fds = {0};
    int mate = handout_next_mate(task, receiver->hello.rank, parcel->next_mate);
    for (; mate < us->size && fds.count < SOCKET_MOST_FDS;
         mate = handout_next_mate(task, receiver->hello.rank, mate + 1)) {
        fds.fds[fds.count++] = mate == us->rank ? task->memory_fd : task->members[mate].memory_fd;
    }
    wire_message message;
    wire_write_empty(&message, WIRE_MEMORIES);
    int error = fds.count > 0 ? connection_send(&receiver->link, &message, &fds) : 0;
    if (error == -ETOOMANYREFS) return error;
    parcel->next_mate = mate;
    parcel->in_flight = fds.count;
    parcel->is_awaited = fds.count > 0;
    return error;
}

ddp_status handout_send(const exchange *task, lobby *room, bool *throttled) {
    int size = task->plan->self.size;
    int allowance = most_in_flight();
    for (int i = 0; i < room->capacity; i++) {
        if (room->guests[i]) allowance -= room->guests[i]->parcel.in_flight;
    }
    *throttled = false;
    for (int i = 0; i < room->capacity; i++) {
        guest *receiver = room->guests[i];
        if (!receiver || !receiver->parcel.is_wanted || receiver->parcel.is_awaited) continue;
        int error = 0;
        if (receiver->parcel.listed < size) {
            error = send_members(task, receiver);
        } else if (receiver->local && receiver->parcel.next_mate < size && allowance > 0 &&
                   !*throttled) {
            error = send_memories(task, receiver);
            allowance -= receiver->parcel.in_flight;
            *throttled = error == -ETOOMANYREFS;
        }
        /* If the rank has closed its connection, reading will show why. */
        if (!error || error == -ETOOMANYREFS || error == -EPIPE || error == -ECONNRESET) continue;
        return status_fail_errno(-error, "Cannot send to rank %d", receiver->hello.rank);
    }
    return DDP_OK;
}

bool handout_confirm(guest *receiver) {
    bool was_awaited = receiver->parcel.is_awaited;
    receiver->parcel.is_awaited = false;
    receiver->parcel.in_flight = 0;
    return was_awaited;
}
