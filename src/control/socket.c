#include "control/socket.h"

#include <errno.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

/* Every open socket, for a forked child to close. Its copies would keep a name taken, and a dead
 * rank's connections open. */
static struct {
    pthread_mutex_t lock;
    int *fds;
    size_t count;
    size_t capacity;
    bool fork_handlers_set;
} open_sockets = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void lock_list(void) { pthread_mutex_lock(&open_sockets.lock); }

static void unlock_list(void) { pthread_mutex_unlock(&open_sockets.lock); }

static void close_all_in_child(void) {
    while (open_sockets.count > 0) close(open_sockets.fds[--open_sockets.count]);
    unlock_list();
}

static void set_fork_handlers(void) {
    open_sockets.fork_handlers_set = !pthread_atfork(lock_list, unlock_list, close_all_in_child);
}

/* On success the list is locked until end_opening, so that no fork falls in between. */
static bool begin_opening(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_fork_handlers);
    if (!open_sockets.fork_handlers_set) return false;
    lock_list();
    if (open_sockets.count < open_sockets.capacity) return true;
    size_t capacity = 2 * open_sockets.capacity + 16;
    int *fds = realloc(open_sockets.fds, capacity * sizeof *fds);
    if (!fds) {
        unlock_list();
        return false;
    }
    open_sockets.fds = fds;
    open_sockets.capacity = capacity;
    return true;
}

static int end_opening(int fd) {
    int result = fd >= 0 ? fd : -errno;
    if (fd >= 0) open_sockets.fds[open_sockets.count++] = fd;
    unlock_list();
    return result;
}

void socket_close(int fd) {
    if (fd < 0) return;
    shutdown(fd, SHUT_RDWR); /* also ends the copy of a child that has yet to close or exec */
    lock_list();
    for (size_t i = 0; i < open_sockets.count; i++) {
        if (open_sockets.fds[i] != fd) continue;
        open_sockets.fds[i] = open_sockets.fds[--open_sockets.count];
        close(fd);
        break;
    }
    unlock_list();
}

static int close_after_error(int fd) {
    int error = errno;
    socket_close(fd);
    return -error;
}

static atomic_bool keeps_bbr;

void sockets_keep_bbr(bool keeps) { atomic_store(&keeps_bbr, keeps); }

/* BBR spaces packets out to the rate that it has seen, which halves the speed of bursts. Every user
 * may choose Reno. */
static void replace_bbr(int fd) {
    char name[16] = "";
    socklen_t length = sizeof name - 1;
    if (atomic_load(&keeps_bbr) || getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &length) ||
        strncmp(name, "bbr", 3) != 0) {
        return;
    }
    if (setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "cubic", 5) != 0)
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
}

static int open_socket(int family) {
    if (!begin_opening()) return -ENOMEM;
    int fd = end_opening(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0 || family == AF_UNIX) return fd;
    int on = 1;
    int off = 0;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on); /* accepted sockets inherit it */
    replace_bbr(fd);
    if (family == AF_INET6) setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    /* Connections of the previous join may still be in TIME_WAIT on this port. */
    return setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) ? close_after_error(fd) : fd;
}

endpoint endpoint_local(uint64_t name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length =
        snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "libddp/%016" PRIx64, name);
    endpoint local = {.length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length)};
    memcpy(&local.address, &address, sizeof address);
    return local;
}

int socket_listen(const endpoint *at) {
    int fd = open_socket(at->address.ss_family);
    if (fd < 0) return fd;
    if (bind(fd, (const struct sockaddr *)&at->address, at->length) || listen(fd, SOMAXCONN)) {
        return close_after_error(fd);
    }
    return fd;
}

int socket_accept(int listener) {
    if (!begin_opening()) return -ENOMEM;
    return end_opening(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

int socket_connect(const endpoint *to) {
    int fd = open_socket(to->address.ss_family);
    if (fd < 0) return fd;
    if (connect(fd, (const struct sockaddr *)&to->address, to->length) && errno != EINPROGRESS) {
        return close_after_error(fd);
    }
    return fd;
}

int socket_error(int fd) {
    int error = 0;
    socklen_t length = sizeof error;
    return getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &length) ? -errno : -error;
}

endpoint socket_own_end(int fd) {
    endpoint end = {.length = sizeof end.address};
    getsockname(fd, (struct sockaddr *)&end.address, &end.length);
    return end;
}

endpoint socket_other_end(int fd) {
    endpoint end = {.length = sizeof end.address};
    getpeername(fd, (struct sockaddr *)&end.address, &end.length);
    return end;
}

bool socket_peer_is_same_user(int fd) {
    struct ucred peer;
    socklen_t length = sizeof peer;
    return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) && peer.uid == geteuid();
}

typedef union {
    struct cmsghdr aligned;
    char bytes[CMSG_SPACE(SOCKET_MOST_FDS * sizeof(int))];
} control_buffer;

int socket_send(int fd, const void *data, size_t bytes, const fd_list *fds) {
    struct iovec part = {.iov_base = (void *)data, .iov_len = bytes};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    control_buffer control = {.bytes = {0}};
    if (fds && fds->count > 0) {
        size_t fd_bytes = (size_t)fds->count * sizeof(int);
        message.msg_control = control.bytes;
        message.msg_controllen = CMSG_SPACE(fd_bytes);
        control.aligned.cmsg_level = SOL_SOCKET;
        control.aligned.cmsg_type = SCM_RIGHTS;
        control.aligned.cmsg_len = CMSG_LEN(fd_bytes);
        memcpy(control.bytes + CMSG_LEN(0), fds->fds, fd_bytes);
    }
    ssize_t sent = 0;
    do {
        sent = sendmsg(fd, &message, MSG_NOSIGNAL);
    } while (sent < 0 && errno == EINTR);
    if (sent == (ssize_t)bytes) return 0;
    /* Messages are small and answered one by one, so only a peer that never reads leaves no room.
     */
    int error = sent < 0 && errno != EAGAIN ? errno : ENOBUFS;
    /* Many callers leave a failure to the next read, and the peer must not wait for this message.
     */
    if (!fds || fds->count == 0) shutdown(fd, SHUT_WR);
    return -error;
}

/* False if there were too many. */
static bool collect_fds(struct msghdr *message, fd_list *list) {
    bool all_fit = true;
    for (struct cmsghdr *part = CMSG_FIRSTHDR(message); part; part = CMSG_NXTHDR(message, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS) continue;
        for (size_t i = 0; i < (part->cmsg_len - CMSG_LEN(0)) / sizeof(int); i++) {
            int fd = -1;
            memcpy(&fd, CMSG_DATA(part) + i * sizeof fd, sizeof fd);
            if (list->count < SOCKET_MOST_FDS) {
                list->fds[list->count++] = fd;
            } else {
                close(fd);
                all_fit = false;
            }
        }
    }
    return all_fit;
}

ssize_t socket_receive(int fd, void *data, size_t capacity, fd_list *fds) {
    struct iovec part = {.iov_base = data, .iov_len = capacity};
    control_buffer control;
    struct msghdr message = {.msg_iov = &part,
                             .msg_iovlen = 1,
                             .msg_control = control.bytes,
                             .msg_controllen = sizeof control.bytes};
    ssize_t received = 0;
    do {
        received = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
    } while (received < 0 && errno == EINTR);
    if (received < 0) return -errno;
    if (!collect_fds(&message, fds)) return -EPROTO;
    if (!(message.msg_flags & MSG_CTRUNC)) return received;
    /* With room left in the buffer, it was this process that could take no more. */
    return fds->count < SOCKET_MOST_FDS ? -EMFILE : -EPROTO;
}

void fd_list_close(fd_list *list) {
    while (list->count > 0) {
        int fd = list->fds[--list->count];
        if (fd >= 0) close(fd);
    }
}
