/* A socket that carries whole messages. Errors are negated errno values, or handshake.h's. */
#ifndef DDP_CONTROL_CONNECTION_H
#define DDP_CONTROL_CONNECTION_H

#include "control/handshake.h"
#include "control/socket.h"
#include "control/waiter.h"
#include "control/wire.h"

typedef struct connection {
    int fd;
    int error;   /* why it ended: -EPIPE if the peer closed it, -EPROTO after garbage */
    bool whole;  /* `message` is complete */
    fd_list fds; /* that came with `message`; closed at the next read unless count is reset */
    wire_message message;
    handshake trust;
} connection;

void connection_open(connection *link, int fd);
void connection_close(connection *link);

/* Sends a caller's first message, and begins the handshake. `fds` may be null. */
int connection_greet(connection *link, const char *token, const greeting *hello,
                     const fd_list *fds);

/* Takes what has arrived, without waiting, and carries the handshake on. True once there is an
 * error, or a new message that is not the handshake's. */
bool connection_read(connection *link);

int connection_send(const connection *link, const wire_message *message, const fd_list *fds);
int connection_send_empty(const connection *link, wire_kind kind);

/* Whether the error lies with this process's limits, not with the peer. */
bool connection_error_is_local(int error);

#endif
