/* Reaching a server, which may not have started yet. */
#include <errno.h>

#include "base/clock.h"
#include "base/text.h"
#include "control/connection.h"
#include "train/server/worker.h"

/* For one address of several, so that one that leads nowhere does not take all the time. */
#define FIRST_PATIENCE 2.0

static ddp_status fail_naming(const server_link *to, ddp_status status, const char *what) {
    failure named = {0};
    link_append_server(&named, to);
    return status_fail(status, "%s %s", named.message, what);
}

static void warn_if_late(const server_link *to, waiter *wait) {
    if (!waiter_warning_due(wait)) return;
    failure named = {0};
    link_append_server(&named, to);
    waiter_warn(wait, named.message);
}

/* Sets call->error if there is no whole answer by then. */
static ddp_status greet(connection *call, const server_link *to, const char *token,
                        const greeting *hello, waiter *wait, double until) {
    ddp_status status = DDP_OK;
    for (bool has_greeted = false; status == DDP_OK && !call->error && !call->whole;) {
        struct pollfd watched = {.fd = call->fd, .events = has_greeted ? POLLIN : POLLOUT};
        status = waiter_poll(wait, &watched, 1, CLOCK_TICK);
        warn_if_late(to, wait);
        if (watched.revents && has_greeted) {
            connection_read(call);
        } else if (watched.revents) {
            call->error = socket_error(call->fd);
            if (!call->error) call->error = connection_greet(call, token, hello, NULL);
            has_greeted = true;
        } else if (waiter_expired(wait) || (!has_greeted && clock_now() >= until)) {
            call->error = -ETIMEDOUT;
        }
    }
    return status;
}

/* DDP_PENDING if another try may go better. */
static ddp_status judge(const connection *call, server_link *to) {
    uint64_t pid = 0;
    ddp_status told = DDP_OK;
    if (call->whole && wire_read_number(&call->message, WIRE_WELCOME, &pid)) {
        to->pid = (int32_t)pid;
        return DDP_OK;
    }
    if (call->whole && wire_kind_of(&call->message) == WIRE_FAILURE &&
        wire_read_failure(&call->message, &told)) {
        return fail_naming(to, told, status_message());
    }
    if (handshake_is_about_token(call->error)) {
        status_set_message("%s. Give the servers and the workers the same LIBDDP_TOKEN.",
                           handshake_explain(call->error));
        return fail_naming(to, DDP_ERROR_MISMATCH, status_message());
    }
    if (call->whole || call->error == -EPROTO || call->error == HANDSHAKE_OTHER_JOB) {
        return fail_naming(to, DDP_ERROR_MISMATCH,
                           "is some other program. Give the address that `ddp serve` shows.");
    }
    if (!connection_error_is_local(call->error)) return DDP_PENDING;
    return status_fail_errno(-call->error, "Cannot connect to a server");
}

static ddp_status try_endpoint(server_link *to, const endpoint *at, const char *token,
                               const greeting *hello, waiter *wait, double patience, int *error) {
    connection call;
    int fd = socket_connect(at);
    connection_open(&call, fd);
    if (fd < 0) call.error = fd;
    if (fd >= 0 && at->address.ss_family == AF_UNIX && !socket_peer_is_same_user(fd))
        call.error = -EACCES;
    ddp_status status = greet(&call, to, token, hello, wait, clock_now() + patience);
    if (status == DDP_OK) status = judge(&call, to);
    if (status == DDP_OK) {
        stream_open(&to->link, fd, to->owner->set->comm->context->settings.heartbeat);
        call.fd = -1;
    }
    *error = call.error;
    connection_close(&call);
    return status;
}

ddp_status dial_server(server_link *to, const server_address *at, const char *token,
                       const greeting *hello, waiter *wait) {
    resolver names = {0};
    ddp_status status = DDP_PENDING;
    double patience = FIRST_PATIENCE;
    int error = 0;
    for (int turn = 0; status == DDP_PENDING && !waiter_expired(wait); turn++) {
        status = at->is_name ? DDP_OK : resolver_step(&names, at->network.host);
        if (status != DDP_OK) break;
        status = DDP_PENDING;
        if (at->is_name || names.found.count > 0) {
            endpoint next =
                at->is_name ? server_address_socket(at) : names.found.at[turn % names.found.count];
            if (!at->is_name) endpoint_set_port(&next, at->network.port);
            status = try_endpoint(to, &next, token, hello, wait, patience, &error);
            if (error == -ETIMEDOUT) patience *= 2;
        }
        warn_if_late(to, wait);
        ddp_status paused = status == DDP_PENDING ? waiter_pause(wait) : DDP_OK;
        if (paused != DDP_OK) status = paused;
    }
    if (status == DDP_PENDING) {
        status_set_errno_message(-error, "has not answered within %g s", wait->timeout);
        if (error == 0) resolver_fail(&names, at->network.host, wait->timeout);
        char what[MESSAGE_CAPACITY] = "";
        text_append(what, sizeof what, "%s%s Start it with `ddp serve`, or check LIBDDP_SERVERS.",
                    error ? "" : "cannot be found. ", status_message());
        status = fail_naming(to, DDP_ERROR_TIMEOUT, what);
    }
    resolver_close(&names);
    if (status == DDP_OK) waiter_renew(wait);
    return status;
}

ddp_status dial_await_answers(worker *self, waiter *wait) {
    ddp_status status = DDP_OK;
    for (server_link *each = self->links; each < self->links + self->link_count; each++) {
        while (status == DDP_OK && each->awaited > 0) {
            if (each->link.error) {
                failure cause = {0};
                status = link_explain_end(each, &cause);
                return status_fail(status, "%s", cause.message);
            }
            if (waiter_expired(wait)) {
                status_set_message("has not answered within %g s.", wait->timeout);
                return fail_naming(each, DDP_ERROR_TIMEOUT, status_message());
            }
            struct pollfd watched;
            stream_flush(&each->link);
            link_watch(each, &watched);
            status = waiter_poll(wait, &watched, 1, CLOCK_TICK);
            link_receive(each);
        }
    }
    return status;
}
