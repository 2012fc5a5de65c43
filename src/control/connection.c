#include "control/connection.h"

#include <errno.h>

void connection_open(connection *link, int fd) {
    link->fd = fd;
    link->error = 0;
    link->whole = false;
    link->fds.count = 0;
    link->message.length = 0;
    link->trust.state = HANDSHAKE_DONE;
    link->trust.is_about_our_job = false;
}

void connection_close(connection *link) {
    fd_list_close(&link->fds);
    socket_close(link->fd);
    connection_open(link, -1);
}

int connection_greet(connection *link, const char *token, const greeting *hello,
                     const fd_list *fds) {
    wire_message message;
    wire_write_greeting(&message, hello);
    handshake_call(&link->trust, token, hello->job, &message);
    return connection_send(link, &message, fds);
}

/* Descriptors stay, for the greeting that they came with. */
static void take_whole_message(connection *link) {
    wire_message reply;
    link->error = handshake_take(&link->trust, &link->message, &reply);
    if (reply.length > 0) connection_send(link, &reply, NULL); /* if it fails, reading shows why */
    if (link->error) link->message.length = 0;
    link->whole = link->message.length > 0;
}

bool connection_read(connection *link) {
    wire_message *message = &link->message;
    if (link->whole) {
        link->whole = false;
        message->length = 0;
        fd_list_close(&link->fds);
    }
    /* Never reads into the next message, so descriptors stay with the one that they came with. */
    while (!link->error && !link->whole) {
        size_t expected = wire_expected_length(message);
        if (expected == 0) {
            link->error = -EPROTO;
        } else if (expected == message->length) {
            take_whole_message(link);
        } else {
            ssize_t got = socket_receive(link->fd, message->bytes + message->length,
                                         expected - message->length, &link->fds);
            if (got == -EAGAIN) return false;
            if (got > 0) message->length += (size_t)got;
            if (got <= 0) link->error = got < 0 ? (int)got : -EPIPE;
        }
    }
    return true;
}

int connection_send(const connection *link, const wire_message *message, const fd_list *fds) {
    return socket_send(link->fd, message->bytes, message->length, fds);
}

int connection_send_empty(const connection *link, wire_kind kind) {
    wire_message message;
    wire_write_empty(&message, kind);
    return connection_send(link, &message, NULL);
}

bool connection_error_is_local(int error) {
    return error == -EMFILE || error == -ENFILE || error == -ENOMEM;
}
