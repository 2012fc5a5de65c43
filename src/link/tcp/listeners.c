/* The port on which other ranks call, and the callers that have not yet said who they are. */
#include <errno.h>

#include "base/clock.h"
#include "base/status.h"
#include "control/connection.h"
#include "link/ports.h"
#include "link/tcp/state.h"

enum { ACCEPTS_PER_TURN = 16 };

void tcp_listeners_close(tcp_link *link) {
    while (link->listener_count > 0) tcp_close(link, &link->listeners[--link->listener_count]);
}

/* On one port, which 0 leaves to the kernel, at each of the card's addresses. Else a negated errno.
 */
static int listen_at_all(tcp_link *link, int port) {
    tcp_card *card = &link->card;
    while (link->listener_count < card->address_count) {
        int i = link->listener_count;
        endpoint at = endpoint_make(card->addresses[i], port);
        int fd = socket_listen(&at);
        /* An IPv6 address is listed also before, or without, passing the test for duplicates. */
        if (fd == -EADDRNOTAVAIL && card->address_count > 1) {
            card->addresses[i] = card->addresses[--card->address_count];
            continue;
        }
        if (fd < 0) return fd;
        link->listeners[link->listener_count++] = fd;
        if (!tcp_watch(link, EPOLL_CTL_ADD, fd, TCP_LISTENER, i, EPOLLIN)) return -errno;
        at = socket_own_end(fd);
        port = endpoint_port(&at);
    }
    return port > 0 ? port : -EIO;
}

ddp_status tcp_listeners_open(tcp_link *link, port_range ports) {
    port_search search = {.range = ports};
    for (int wanted; port_search_next(&search, &wanted);) {
        int port = listen_at_all(link, wanted);
        if (port > 0) {
            link->card.port = (uint16_t)port;
            return DDP_OK;
        }
        tcp_listeners_close(link);
        if (port != -EADDRINUSE && port != -EACCES)
            return status_fail_errno(-port, "Cannot listen for the ranks of other hosts");
    }
    if (ports.last == 0) return status_fail(DDP_ERROR_RESOURCE, "No TCP port is free.");
    return status_fail(DDP_ERROR_RESOURCE,
                       "No port in %d-%d is free. Widen LIBDDP_PORTS: each rank of a host needs "
                       "one.",
                       ports.first, ports.last);
}

static tcp_guest *oldest_guest(const tcp_link *link) {
    tcp_guest *oldest = NULL;
    for (tcp_guest *each = link->guests; each < link->guests + link->guest_capacity; each++) {
        if (each->caller.fd >= 0 && (!oldest || each->order < oldest->order)) oldest = each;
    }
    return oldest;
}

/* If the one that has to go was a rank after all, it calls again. */
static tcp_guest *make_room(tcp_link *link) {
    for (tcp_guest *each = link->guests; each < link->guests + link->guest_capacity; each++) {
        if (each->caller.fd < 0) return each;
    }
    tcp_guest *oldest = oldest_guest(link);
    tcp_close(link, &oldest->caller.fd);
    return oldest;
}

static void set_deaf(tcp_link *link, bool is_deaf) {
    link->is_deaf = is_deaf;
    for (int i = 0; i < link->listener_count; i++)
        tcp_watch(link, EPOLL_CTL_MOD, link->listeners[i], TCP_LISTENER, i, is_deaf ? 0 : EPOLLIN);
}

void tcp_listeners_resume(tcp_link *link) {
    if (link->is_deaf) set_deaf(link, false);
}

/* The caller waits in the kernel's queue meanwhile. */
static void bear_shortage(tcp_link *link) {
    tcp_guest *oldest = oldest_guest(link);
    if (oldest) {
        tcp_close(link, &oldest->caller.fd);
        return;
    }
    set_deaf(link, true);
    if (link->deaf_since == 0) link->deaf_since = clock_now();
    tcp_note_shortage(link);
}

void tcp_listeners_accept(tcp_link *link, int index) {
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        int fd = socket_accept(link->listeners[index]);
        /* accept reports a shortage even if nobody waits, which only the first call rules out. */
        if (i == 0 && (connection_error_is_local(fd) || fd == -ENOBUFS)) bear_shortage(link);
        if (fd < 0) return;
        link->deaf_since = 0;
        tcp_guest *guest = make_room(link);
        *guest = (tcp_guest){.caller.fd = fd, .order = link->arrivals++};
        if (tcp_watch(link, EPOLL_CTL_ADD, fd, TCP_GUEST, (int)(guest - link->guests), EPOLLIN)) {
            tcp_hear_guest(link, &guest->caller);
        } else {
            tcp_close(link, &guest->caller.fd);
        }
    }
}
