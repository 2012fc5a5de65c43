#include "scripted_network.h"

#include <errno.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/status.h"
#include "fuzz.h"

enum { MOST_PEERS = 4, MOST_WAITS = 24, MOST_MESSAGES = 32 };

static struct {
    struct {
        int ours, theirs;
        bool is_local, is_taken;
    } peers[MOST_PEERS];
    int peer_count;
    int listeners[2]; /* the local one first */
    int listener_count;
    int waits;
} script;

void script_add_peer(const uint8_t *data, size_t size, bool is_local) {
    REQUIRE(script.peer_count < MOST_PEERS);
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    socket_send(ends[1], data, size, NULL);
    int i = script.peer_count++;
    script.peers[i].ours = ends[0];
    script.peers[i].theirs = ends[1];
    script.peers[i].is_local = is_local;
}

void script_add_rank(const uint8_t *data, size_t size, bool is_local) {
    enum { LENGTH_AT = 12 };
    if (script.peer_count == MOST_PEERS) return;
    script_add_peer(data, 0, is_local);
    for (size_t at = 2, count = 0; at <= size && count < MOST_MESSAGES; at += 2, count++) {
        wire_kind kind = data[at - 2] % WIRE_KIND_COUNT;
        size_t length = data[at - 1] < size - at ? data[at - 1] : size - at;
        wire_message next;
        wire_write_empty(&next, kind);
        next.bytes[LENGTH_AT] = (unsigned char)length;
        memcpy(next.bytes + WIRE_HEADER_BYTES, data + at, length);
        fd_list fds = {.count = is_local && (kind == WIRE_ARRIVAL || kind == WIRE_MEMORIES),
                       .fds = {STDERR_FILENO}};
        socket_send(script.peers[script.peer_count - 1].theirs, next.bytes,
                    WIRE_HEADER_BYTES + length, &fds);
        at += length;
    }
}

/* socket_close closes only the sockets that the library made. */
void script_end(void) {
    for (int i = 0; i < script.peer_count; i++) {
        close(script.peers[i].ours);
        close(script.peers[i].theirs);
    }
    for (int i = 0; i < script.listener_count; i++) close(script.listeners[i]);
    memset(&script, 0, sizeof script);
}

static int take_peer(bool is_local, int otherwise) {
    for (int i = 0; i < script.peer_count; i++) {
        if (script.peers[i].is_taken || script.peers[i].is_local != is_local) continue;
        script.peers[i].is_taken = true;
        return script.peers[i].ours;
    }
    return otherwise;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names */
__typeof__(socket_listen) __wrap_socket_listen;
__typeof__(socket_accept) __wrap_socket_accept;
__typeof__(socket_connect) __wrap_socket_connect;
__typeof__(waiter_poll) __wrap_waiter_poll;

int __wrap_socket_listen(const endpoint *at) {
    (void)at;
    if (script.listener_count == 2) return -EMFILE;
    return script.listeners[script.listener_count++] = eventfd(1, 0);
}

int __wrap_socket_accept(int listener) {
    return take_peer(listener == script.listeners[0], -EAGAIN);
}

int __wrap_socket_connect(const endpoint *to) {
    return take_peer(to->address.ss_family == AF_UNIX, -EMFILE);
}

ddp_status __wrap_waiter_poll(waiter *wait, struct pollfd *watched, size_t count, double seconds) {
    (void)wait;
    (void)seconds;
    poll(watched, count, 0);
    return ++script.waits < MOST_WAITS
               ? DDP_OK
               : status_fail(DDP_ERROR_INTERRUPTED, "The script has ended.");
}
/* NOLINTEND(bugprone-reserved-identifier) */
