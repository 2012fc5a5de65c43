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

/* Sends one message, or all that is left if that is none. Returns its length. */
static size_t feed(int fd, const uint8_t *data, size_t size, bool is_local) {
    wire_message next = {.length = size < WIRE_CAPACITY ? size : WIRE_CAPACITY};
    memcpy(next.bytes, data, next.length);
    size_t length = wire_expected_length(&next);
    if (length > 0 && length < next.length) next.length = length;
    wire_kind kind = wire_kind_of(&next);
    fd_list fds = {.count = is_local && (kind == WIRE_ARRIVAL || kind == WIRE_MEMORIES),
                   .fds = {STDERR_FILENO}};
    socket_send(fd, next.bytes, next.length, &fds);
    return next.length;
}

void script_add_peer(const uint8_t *data, size_t size, bool is_local) {
    if (script.peer_count == MOST_PEERS) return;
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    for (size_t at = 0, count = 0; at < size && count < MOST_MESSAGES; count++)
        at += feed(ends[1], data + at, size - at, is_local);
    int i = script.peer_count++;
    script.peers[i].ours = ends[0];
    script.peers[i].theirs = ends[1];
    script.peers[i].is_local = is_local;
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
