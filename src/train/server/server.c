#include "train/server/server.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "base/thread.h"
#include "control/lobby.h"
#include "train/server/session.h"
#include "train/tensors.h"

enum { ARRIVING_AT_ONCE = 192, EVENTS_PER_ROUND = 64 };

#define SECONDS_BETWEEN_HOST_CHECKS 0.25

typedef struct client {
    list node;
    ddp_server *host;
    caller caller;
    bool awaits_room; /* to write, as epoll knows */
} client;

struct ddp_server {
    server_address address;
    char *token;
    double heartbeat;
    pid_t owner;
    lobby room;
    int events;  /* an epoll of the clients */
    int stop_fd; /* an eventfd */
    pthread_t thread;
    atomic_bool is_stopping;
    list clients;
    session_table table;
    endpoint door; /* where a server with a name listens for other hosts; zeros until it does */
    _Atomic uint64_t bytes_received, bytes_sent;
};

/* ---- Clients ---- */

static int place_body(void *user, const frame *head, void **body) {
    client *from = user;
    from->caller.body = parcel_create(&from->host->table.pool, head->bytes);
    if (!from->caller.body) return -ENOMEM;
    *body = from->caller.body->data;
    return 0;
}

static int open_door(ddp_server *self, caller *from, const frame *head) {
    if (from->link.is_tcp || head->bytes != sizeof(door_request)) return -EPROTO;
    const door_request *asked = (const door_request *)from->body->data;
    if (asked->ports.first < 0 || asked->ports.last > UINT16_MAX) return -EPROTO;
    bool is_open = self->door.length && ip_equal(endpoint_ip(&self->door), asked->ip);
    int port = is_open ? endpoint_port(&self->door)
                       : lobby_listen_in_range(&self->room, asked->ip, asked->ports);
    if (port < 0) {
        ddp_status status = status_fail_errno(-port, "cannot listen for the other hosts");
        caller_tell_failure(&self->table, from, status, status_message());
        return 0;
    }
    self->door = endpoint_make(asked->ip, port);
    stream_send(&from->link, (frame){.kind = FRAME_DONE, .index = port}, NULL);
    return 0;
}

static int take_frame(void *user, const frame *head) {
    client *from = user;
    int error = head->kind == FRAME_DOOR ? open_door(from->host, &from->caller, head)
                                         : session_hear(&from->host->table, &from->caller, head);
    parcel_release(&from->caller.body);
    return error;
}

static void count_traffic(ddp_server *self, stream *link) {
    if (link->received) self->bytes_received += link->received;
    if (link->sent) self->bytes_sent += link->sent;
    link->received = link->sent = 0;
}

static void dismiss(ddp_server *self, client *leaving) {
    caller *who = &leaving->caller;
    if (who->link.error == -EPROTO || who->link.error == -ENOMEM) {
        const char *why =
            who->link.error == -EPROTO ? "has got a malformed message." : "has run out of memory.";
        log_write(DDP_LOG_WARNING, "server: drops rank %d (%s, pid %d), as it %s", who->hello.rank,
                  who->hello.host, who->hello.pid, why);
        ddp_status status = who->link.error == -EPROTO ? DDP_ERROR_MISMATCH : DDP_ERROR_RESOURCE;
        who->link.error = 0;
        caller_tell_failure(&self->table, who, status, why);
    }
    epoll_ctl(self->events, EPOLL_CTL_DEL, who->link.fd, NULL);
    stream_close(&who->link);
    count_traffic(self, &who->link);
    parcel_release(&who->body);
    session_part_with(who);
    list_remove(&leaving->node);
    free(leaving);
}

static int watch(const ddp_server *self, client *watched, int operation) {
    struct epoll_event wanted = {.events = EPOLLIN | (watched->awaits_room ? EPOLLOUT : 0),
                                 .data.ptr = watched};
    return epoll_ctl(self->events, operation, watched->caller.link.fd, &wanted);
}

/* Any frame that came in may have left answers for any client, and so may a departure. */
static void send_answers(ddp_server *self) {
    for (bool has_dismissed = true; has_dismissed;) {
        has_dismissed = false;
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a dismissed client has left the list */
        LIST_EACH(node, &self->clients) {
            client *each = LIST_OWNER(node, client, node);
            stream *link = &each->caller.link;
            if (link->error) {
                dismiss(self, each);
                has_dismissed = true;
                continue;
            }
            if (!each->awaits_room) stream_flush(link);
            count_traffic(self, link);
            if (each->awaits_room == stream_has_output(link)) continue;
            each->awaits_room = !each->awaits_room;
            watch(self, each, EPOLL_CTL_MOD);
        }
    }
}

static void hear_clients(ddp_server *self) {
    static const stream_reader reader = {place_body, take_frame};
    struct epoll_event events[EVENTS_PER_ROUND];
    int count = epoll_wait(self->events, events, EVENTS_PER_ROUND, 0);
    for (int i = 0; i < count; i++) {
        client *ready = events[i].data.ptr;
        if (events[i].events & EPOLLOUT) stream_flush(&ready->caller.link);
        if (events[i].events != EPOLLOUT) stream_receive(&ready->caller.link, &reader, ready);
    }
}

/* ---- Newcomers ---- */

static void admit(ddp_server *self, guest *visitor, const greeting *hello) {
    wire_message answer;
    if (hello->version != WIRE_VERSION) {
        wire_write_failure(&answer, DDP_ERROR_MISMATCH,
                           "has another version of libddp. Install the same on all hosts.");
        connection_send(&visitor->link, &answer, NULL);
        return;
    }
    client *made = calloc(1, sizeof *made);
    if (!made) return;
    made->host = self;
    made->caller.hello = *hello;
    stream_open(&made->caller.link, visitor->link.fd, self->heartbeat);
    if (watch(self, made, EPOLL_CTL_ADD) != 0) {
        free(made);
        return;
    }
    wire_write_number(&answer, WIRE_WELCOME, (uint64_t)self->owner);
    connection_send(&visitor->link, &answer, NULL); /* if it fails, reading shows why */
    visitor->link.fd = -1;
    list_append(&self->clients, &made->node);
}

static void hear_guests(ddp_server *self) {
    for (int i = 0; i < self->room.capacity; i++) {
        guest *visitor = self->room.guests[i];
        if (!visitor || !visitor->ready || !connection_read(&visitor->link)) continue;
        greeting hello;
        if (visitor->link.whole && wire_read_greeting(&visitor->link.message, &hello) &&
            hello.job == SERVER_JOB) {
            admit(self, visitor, &hello);
        }
        lobby_dismiss(&self->room, visitor);
    }
}

static void *serve(void *argument) {
    ddp_server *self = argument;
    const struct pollfd others[] = {{self->events, POLLIN, 0}, {self->stop_fd, POLLIN, 0}};
    waiter wait = {0};
    double check_at = 0;
    bool has_warned = false;
    while (!self->is_stopping) {
        if (lobby_wait(&self->room, &wait, CLOCK_TICK, others, 2) != DDP_OK) {
            if (!has_warned) log_write(DDP_LOG_WARNING, "server: %s", status_message());
            has_warned = true;
            poll(NULL, 0, 1); /* the listener stays ready */
        }
        hear_guests(self);
        hear_clients(self);
        if (clock_now() >= check_at) {
            check_at = clock_now() + SECONDS_BETWEEN_HOST_CHECKS;
            LIST_EACH(node, &self->clients) {
                stream_check_host(&LIST_OWNER(node, client, node)->caller.link, self->heartbeat);
            }
        }
        send_answers(self);
    }
    return NULL;
}

/* ---- Starting and ending ---- */

/* Returns the port, or a negated errno. Other hosts may know a name by any of its addresses. */
static int listen_on_network(ddp_server *self, const settings *config) {
    const address *at = &self->address.network;
    ip_address ip = {{0}};
    endpoint numeric;
    if (address_is_numeric(at->host, &numeric) ||
        (address_is_loopback(at->host) && address_is_numeric("127.0.0.1", &numeric))) {
        ip = endpoint_ip(&numeric);
    }
    return lobby_listen_in_range(&self->room, ip,
                                 at->port ? (port_range){at->port, at->port} : config->ports);
}

static ddp_status start_listening(ddp_server *self, const settings *config) {
    server_address *at = &self->address;
    /* A lobby's first listener is a Unix socket. */
    const server_address name = at->is_name ? *at : server_address_draw();
    const endpoint local = server_address_socket(&name);
    int port = lobby_listen(&self->room, &local);
    if (port == 0 && !at->is_name) port = listen_on_network(self, config);
    if (port == -EADDRINUSE || port == -EADDRNOTAVAIL) {
        return status_fail(DDP_ERROR_SYSTEM, "A server cannot listen at %s: %s", at->text,
                           port == -EADDRINUSE
                               ? "another program or server does. Give it another address."
                               : "that is not this host's. Give it an address of this host.");
    }
    if (port < 0) return status_fail_errno(-port, "A server cannot listen at %s", at->text);
    if (at->is_name) return DDP_OK;
    char *digits = strrchr(at->text, ':') + 1;
    snprintf(digits, sizeof at->text - (size_t)(digits - at->text), "%d", port);
    at->network.port = port;
    return DDP_OK;
}

static ddp_status set_up(ddp_server *self, const char *token) {
    settings config;
    ddp_status status = settings_read(&config);
    if (status == DDP_OK) status = kernels_select(config.kernels, &self->table.kernels);
    if (status != DDP_OK) return status;
    log_set_level(config.log_level);
    sockets_keep_bbr(config.keeps_bbr);
    self->heartbeat = config.heartbeat;
    self->token = strdup(token);
    if (!self->token || (self->events = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (self->stop_fd = eventfd(0, EFD_CLOEXEC)) < 0) {
        return status_fail_errno(errno, "Cannot start a server");
    }
    status = lobby_open(&self->room, ARRIVING_AT_ONCE, self->token, SERVER_JOB);
    return status == DDP_OK ? start_listening(self, &config) : status;
}

static void release(ddp_server *self) {
    lobby_close(&self->room);
    if (self->events >= 0) close(self->events);
    if (self->stop_fd >= 0) close(self->stop_fd);
    pool_empty(&self->table.pool);
    free(self->token);
    free(self);
}

ddp_status server_create(const server_address *at, const char *token, ddp_server **created) {
    ddp_server *self = malloc(sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot start a server");
    *self = (ddp_server){.address = *at,
                         .owner = getpid(),
                         .events = -1,
                         .stop_fd = -1,
                         .table.pool.keeps_all = true};
    list_init(&self->clients);
    list_init(&self->table.sessions);
    ddp_status status = set_up(self, token);
    if (status == DDP_OK) status = thread_start(serve, self, "ddp-server", &self->thread);
    if (status != DDP_OK) release(self);
    if (status == DDP_OK) *created = self;
    return status;
}

void server_destroy(ddp_server *self) {
    self->is_stopping = true;
    eventfd_write(self->stop_fd, 1);
    pthread_join(self->thread, NULL);
    LIST_EACH(node, &self->clients) {
        caller *each = &LIST_OWNER(node, client, node)->caller;
        if (each->joined) each->joined->has_failed = true; /* so that no departure ends a wait */
        caller_tell_failure(&self->table, each, DDP_ERROR_PEER_LOST, "has been stopped");
    }
    LIST_EACH(node, &self->clients) dismiss(self, LIST_OWNER(node, client, node));
    release(self);
}

const server_address *server_get_address(const ddp_server *self) { return &self->address; }

ddp_server_load server_get_load(const ddp_server *self) {
    return (ddp_server_load){.struct_size = sizeof(ddp_server_load),
                             .open_sets = self->table.open_count,
                             .served_sets = self->table.served_count,
                             .bytes_received = self->bytes_received,
                             .bytes_sent = self->bytes_sent,
                             .state_bytes = self->table.state_bytes};
}

bool server_is_inherited(const ddp_server *self) { return self->owner != getpid(); }
