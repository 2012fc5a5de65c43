#include "control/lobby.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/status.h"
#include "control/search.h"
#include "control/store.h"

enum {
    SPARE_GUESTS = 64,
    ACCEPTS_PER_ROUND = 16, /* below SPARE_GUESTS: a rank is heard before a flood pushes it out */
};

/* A child that has not reached exec yet holds on to the previous join's listener. */
#define SECONDS_FOR_PLACE_TO_CLEAR 1.0

static void close_listeners(lobby *room) {
    /* TCP goes first, so that it never names a Unix socket that is closed. */
    while (room->listener_count > 0) socket_close(room->listeners[--room->listener_count]);
}

/* Returns 0 or a negated errno. */
static int open_listeners(lobby *room, const meeting *plan) {
    endpoint local = endpoint_local(plan->location);
    int fd = socket_listen(&local);
    if (fd < 0) return fd;
    room->listeners[room->listener_count++] = fd;

    /* A name may have addresses that are not this host's, or of a family that is switched off. */
    int skipped = 0;
    for (int i = 0; i < plan->endpoints.count; i++) {
        fd = socket_listen(&plan->endpoints.at[i]);
        if (fd >= 0) {
            room->listeners[room->listener_count++] = fd;
        } else if (fd == -EADDRNOTAVAIL || fd == -EAFNOSUPPORT) {
            skipped = fd;
        } else {
            return fd;
        }
    }
    return room->listener_count > 1 ? 0 : skipped;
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
                           "address of that host, such as 127.0.0.1.",
                           plan->place, plan->self.host);
    }
    return status_fail_errno(-error, "Rank 0 cannot listen on %s", plan->place);
}

static ddp_status take_place(lobby *room, const meeting *plan, waiter *wait) {
    double give_up_at = clock_now() + SECONDS_FOR_PLACE_TO_CLEAR;
    while (true) {
        int error = open_listeners(room, plan);
        if (!error) return DDP_OK;
        close_listeners(room);
        if (error != -EADDRINUSE || clock_now() >= give_up_at || waiter_expired(wait)) {
            return fail_to_listen(plan, error);
        }
        bool busy = false;
        ddp_status status = search_for_rival(plan, wait, &busy);
        if (busy) give_up_at = clock_now() + SECONDS_FOR_PLACE_TO_CLEAR;
        if (status == DDP_OK) status = waiter_pause(wait);
        if (status != DDP_OK) return status;
    }
}

static ddp_status publish(const meeting *plan, waiter *wait) {
    bool busy = false;
    ddp_status status = search_for_rival(plan, wait, &busy);
    if (status != DDP_OK) return status;
    wire_message message;
    wire_write_location(&message, plan->location);
    return store_put(plan->store, STORE_LOCATION, 0, &message);
}

ddp_status lobby_open(lobby *room, const meeting *plan, waiter *wait) {
    *room = (lobby){0};
    size_t capacity = (size_t)plan->self.size + SPARE_GUESTS;
    room->guests = (guest **)calloc(capacity, sizeof(guest *));
    room->watched = calloc(capacity + 1 + ADDRESS_MOST_ENDPOINTS, sizeof *room->watched);
    if (!room->guests || !room->watched) return status_fail_errno(ENOMEM, "Cannot join");
    room->capacity = (int)capacity;
    ddp_status status = take_place(room, plan, wait);
    return status == DDP_OK && plan->way == MEET_IN_STORE ? publish(plan, wait) : status;
}

static void clear_slot(guest **slot) {
    connection_close(&(*slot)->link);
    free(*slot);
    *slot = NULL;
}

static guest **slot_of(const lobby *room, const guest *visitor) {
    for (int i = 0; i < room->capacity; i++) {
        if (room->guests[i] == visitor) return &room->guests[i];
    }
    return NULL;
}

void lobby_dismiss(lobby *room, guest *visitor) { clear_slot(slot_of(room, visitor)); }

/* If that was a rank after all, it tries again. Null if every guest is welcomed. */
static guest **evict_oldest_stranger(lobby *room) {
    guest **oldest = NULL;
    for (guest **slot = room->guests; slot < room->guests + room->capacity; slot++) {
        if (!*slot || (*slot)->welcomed) continue;
        if (!oldest || (*slot)->order < (*oldest)->order) oldest = slot;
    }
    if (oldest) clear_slot(oldest);
    return oldest;
}

void lobby_make_room(lobby *room) {
    int probe = eventfd(0, EFD_CLOEXEC);
    if (probe >= 0) {
        close(probe);
    } else if (connection_error_is_local(-errno)) {
        evict_oldest_stranger(room);
    }
}

static ddp_status accept_guests(lobby *room, int listener) {
    bool local = listener == room->listeners[0];
    for (int i = 0; i < ACCEPTS_PER_ROUND; i++) {
        int fd = socket_accept(listener);
        if (connection_error_is_local(fd)) {
            /* accept fails so even if nobody waits, which only the first call rules out. */
            if (i > 0 || evict_oldest_stranger(room)) break;
            return status_fail_errno(-fd, "Cannot accept another rank's connection");
        }
        if (fd < 0) break;
        if (local && !socket_peer_is_same_user(fd)) {
            socket_close(fd);
            continue;
        }
        guest **slot = slot_of(room, NULL);
        if (!slot) slot = evict_oldest_stranger(room);
        guest *visitor = slot ? malloc(sizeof *visitor) : NULL;
        if (!visitor) {
            socket_close(fd);
            return status_fail_errno(ENOMEM, "Cannot accept another rank's connection");
        }
        *visitor = (guest){.local = local, .ready = true, .order = room->arrivals++};
        connection_open(&visitor->link, fd);
        *slot = visitor;
    }
    return DDP_OK;
}

ddp_status lobby_wait(lobby *room, waiter *wait, double seconds) {
    /* Packed, because poll refuses more entries than the limit on open files. */
    size_t count = 0;
    for (int i = 0; i < room->listener_count; i++) {
        room->watched[count++] = (struct pollfd){.fd = room->listeners[i], .events = POLLIN};
    }
    for (int i = 0; i < room->capacity; i++) {
        if (!room->guests[i]) continue;
        room->watched[count++] = (struct pollfd){.fd = room->guests[i]->link.fd, .events = POLLIN};
    }
    ddp_status status = waiter_poll(wait, room->watched, count, seconds);

    const struct pollfd *next = room->watched + room->listener_count;
    for (int i = 0; i < room->capacity; i++) {
        if (room->guests[i]) room->guests[i]->ready = (next++)->revents != 0;
    }
    for (int i = 0; i < room->listener_count && status == DDP_OK; i++) {
        if (room->watched[i].revents) status = accept_guests(room, room->listeners[i]);
    }
    return status;
}

void lobby_stop_listening(lobby *room) {
    close_listeners(room);
    for (int i = 0; i < room->capacity; i++) {
        if (room->guests[i] && !room->guests[i]->welcomed) clear_slot(&room->guests[i]);
    }
}

void lobby_close(lobby *room) {
    close_listeners(room);
    for (int i = 0; i < room->capacity; i++) {
        if (room->guests[i]) clear_slot(&room->guests[i]);
    }
    free((void *)room->guests);
    free(room->watched);
}
