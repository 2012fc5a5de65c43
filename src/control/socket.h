/* Stream sockets that never block, raise SIGPIPE, or live on in a child process.
 * Functions that return a number give a negated errno on failure. */
#ifndef DDP_CONTROL_SOCKET_H
#define DDP_CONTROL_SOCKET_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/types.h>

enum { SOCKET_MOST_FDS = 32 }; /* in one message */

typedef struct endpoint {
    struct sockaddr_storage address;
    socklen_t length;
} endpoint;

typedef struct fd_list {
    int count;
    int fds[SOCKET_MOST_FDS];
} fd_list;

/* The abstract Unix socket that a number names. It has no file, so a killed rank leaves none. */
endpoint endpoint_local(uint64_t name);

/* For the whole process: whether new TCP sockets use BBR where that is the system's choice. */
void sockets_keep_bbr(bool keeps);

int socket_listen(const endpoint *at);
int socket_accept(int listener);

/* A TCP connection may still be under way: once it is writable, socket_error has the outcome. */
int socket_connect(const endpoint *to);
int socket_error(int fd);

/* Zeros if the socket has no such end. */
endpoint socket_own_end(int fd);
endpoint socket_other_end(int fd);

/* Accepts a negative number. */
void socket_close(int fd);

/* For a Unix socket: whether the kernel says that this user is at the other end. */
bool socket_peer_is_same_user(int fd);

/* Sends all and returns 0, or fails. `fds` may be null. */
int socket_send(int fd, const void *data, size_t bytes, const fd_list *fds);

/* Returns the number of bytes, 0 at the end, and adds the descriptors that came to `fds`. */
ssize_t socket_receive(int fd, void *data, size_t capacity, fd_list *fds);

/* Passes over negative numbers. */
void fd_list_close(fd_list *list);

#endif
