#include "control/lobby.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/status.h"

enum {
    SPARE_GUESTS = 64,
    ACCEPTS_PER_ROUND = 16, /* below SPARE_GUESTS: a rank is heard before a flood pushes it out */
};

static void close_listeners(lobby *room) {
    /* TCP goes first, so that it never names a Unix socket that is closed. */
    while (room->listener_count > 0) socket_close(room->listeners[--room->listener_count]);
}

ddp_status lobby_open(lobby *room, int ranks, const char *token, uint64_t job_number) {
    *room = (lobby){.token = token, .job = job_number};
    size_t capacity = (size_t)ranks + SPARE_GUESTS;
    room->guests = (guest **)calloc(capacity, sizeof(guest *));
    room->watched =
        calloc(capacity + LOBBY_MOST_LISTENERS + LOBBY_MOST_OTHERS, sizeof *room->watched);
    if (!room->guests || !room->watched) return status_fail_errno(ENOMEM, "Cannot join");
    room->capacity = (int)capacity;
    return DDP_OK;
}

int lobby_listen(lobby *room, const endpoint *at) {
    if (room->listener_count == LOBBY_MOST_LISTENERS) return -ENOSPC;
    int fd = socket_listen(at);
    if (fd < 0) return fd;
    room->listeners[room->listener_count++] = fd;
    endpoint bound = socket_own_end(fd);
    return at->address.ss_family == AF_UNIX ? 0 : endpoint_port(&bound);
}

int lobby_listen_in_range(lobby *room, ip_address ip, port_range ports) {
    static const ip_address any_ipv4 = {{[10] = 0xFF, [11] = 0xFF}};
    int result = -EADDRINUSE;
    /* From the top, since the link between hosts takes its ports from the bottom. */
    for (int port = ports.last; port >= ports.first && result == -EADDRINUSE; port--) {
        endpoint at = endpoint_make(ip, port);
        result = lobby_listen(room, &at);
        bool lacks_ipv6 = result == -EAFNOSUPPORT || result == -EADDRNOTAVAIL;
        if (!lacks_ipv6 || !ip_equal(ip, (ip_address){{0}})) continue;
        at = endpoint_make(any_ipv4, port);
        result = lobby_listen(room, &at);
    }
    return result;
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
        handshake_listen(&visitor->link.trust, room->token, room->job);
        *slot = visitor;
    }
    return DDP_OK;
}

ddp_status lobby_wait(lobby *room, waiter *wait, double seconds, const struct pollfd *others,
                      int other_count) {
    /* Packed, because poll refuses more entries than the limit on open files. */
    size_t count = 0;
    for (int i = 0; i < room->listener_count; i++) {
        room->watched[count++] = (struct pollfd){.fd = room->listeners[i], .events = POLLIN};
    }
    for (int i = 0; i < room->capacity; i++) {
        if (!room->guests[i]) continue;
        room->watched[count++] = (struct pollfd){.fd = room->guests[i]->link.fd, .events = POLLIN};
    }
    for (int i = 0; i < other_count; i++) room->watched[count++] = others[i];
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
