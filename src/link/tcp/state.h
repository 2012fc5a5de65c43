/* The state of the link, which its files share.
 *
 * Two ranks have one connection, so that an answer carries the acknowledgement of what it answers.
 * The price: when a rank exits with unread data, or data reaches it afterwards, its kernel resets
 * the connection and drops what it has not sent. So a packet counts as done only once it has left
 * the kernel, and a rank that ends in good order also waits for the acknowledgement. */
#ifndef DDP_LINK_TCP_STATE_H
#define DDP_LINK_TCP_STATE_H

#include <sys/epoll.h>

#include "base/list.h"
#include "base/numbers.h"
#include "base/pool.h"
#include "link/link.h"
#include "link/shm/arena.h"
#include "link/tcp/card.h"
#include "link/waker.h"

#define TCP_PACKET_LIMIT MIB

/* A packet that fits the first read takes one system call, and is copied. A larger one goes to its
 * place. In a stream of large packets the first read is as long as the kernel's own packets, since
 * leaving a part of one behind measures a tenth slower. */
#define TCP_FIRST_READ_BYTES (18 * KIB)
#define TCP_INBOX_BYTES (66 * KIB)
#define TCP_STREAM_PACKET_BYTES (256 * KIB)

typedef struct tcp_link tcp_link;

typedef enum tcp_peer_state {
    TCP_PEER_UNUSED,
    TCP_PEER_CONNECTING, /* or, with no socket, about to try again */
    TCP_PEER_GREETED,    /* this rank awaits the answer */
    TCP_PEER_OPEN,
    TCP_PEER_ENDING, /* progress reports it */
    TCP_PEER_LOST,
} tcp_peer_state;

/* A socket whose other end has yet to prove that it is a rank. */
typedef struct tcp_stranger {
    int fd;
    size_t heard_bytes;
    tcp_greeting heard;
} tcp_stranger;

/* The packet that is arriving. */
typedef struct tcp_input {
    size_t front_bytes, body_bytes; /* that have come */
    struct {
        tcp_frame frame;
        char head[LINK_HEAD_BYTES];
    } front;
    char *buffer; /* for a body that the user has no place for */
    bool has_had_place;
    bool is_streaming; /* the last packet was large */
} tcp_input;

typedef struct tcp_output {
    list unwritten, unsent; /* packets: not yet in the kernel as a whole, and waiting there */
    int count;
    size_t bytes;
    uint64_t written; /* ever */
    bool is_broken, has_low_mark;
} tcp_output;

typedef struct tcp_peer {
    tcp_link *link; /* NULL until first used */
    int rank;
    tcp_peer_state state;
    int fd;
    uint32_t watched; /* the events for which that is in the epoll, or 0 */
    list in_used, in_open, in_writing, in_ending;

    tcp_stranger called;
    int rival_fd; /* its own call, which crossed this rank's */
    int address_index, hang_ups;
    bool was_refused; /* at any address, which shows that waiting would not help */
    double first_called_at, called_at;

    tcp_input input;
    tcp_output output;
    link_loss how;
    const char *why;
} tcp_peer;

typedef struct tcp_guest {
    tcp_stranger caller; /* its descriptor is -1 while the place is free */
    uint64_t order;
} tcp_guest;

struct tcp_link {
    transport base;
    const job *job;
    arena *arena;
    tcp_card card;
    double patience; /* seconds for which a rank is called that the network does not reach */
    int poll_fd;
    waker waker;
    pool pool;

    int listeners[TCP_MOST_ADDRESSES], listener_count;
    bool is_deaf;      /* for want of a descriptor */
    double deaf_since; /* 0 once a call has been taken */
    tcp_guest *guests;
    int guest_capacity;
    uint64_t arrivals;

    tcp_peer *peers; /* by rank */
    list used, open, writing, ending;
    int open_count, opening_count;
    unsigned turns_to_poll, turns_awake;
    bool has_moved, has_unwatched, has_warned;
    char inbox[TCP_INBOX_BYTES];
};

typedef enum tcp_source { TCP_LISTENER, TCP_GUEST, TCP_PEER } tcp_source;

/* Adds, changes or removes what the link's epoll watches. */
static inline bool tcp_watch(const tcp_link *link, int operation, int fd, tcp_source source,
                             int index, uint32_t events) {
    struct epoll_event event = {events, {.u64 = (uint64_t)source << 32 | (uint32_t)index}};
    return epoll_ctl(link->poll_fd, operation, fd, &event) == 0;
}

/* peer.c */
tcp_peer *tcp_peer_at(tcp_link *link, int rank);
void tcp_peer_enter(tcp_peer *self, tcp_peer_state state);
void tcp_peer_watch(tcp_peer *self, uint32_t events); /* while it is open */
/* Nothing more is delivered. `why` must last until progress has reported it. */
void tcp_peer_end(tcp_peer *self, link_loss how, const char *why);
void tcp_peer_end_for_memory(tcp_peer *self);
void tcp_note_shortage(tcp_link *link);
void tcp_warn_of_shortage(void); /* the errand of the waker */
void tcp_peer_close(tcp_peer *self);
void tcp_peers_report_ends(tcp_link *link);
void tcp_close(const tcp_link *link, int *fd); /* accepts -1, and leaves it */

/* listeners.c */
ddp_status tcp_listeners_open(tcp_link *link, port_range ports);
void tcp_listeners_accept(tcp_link *link, int index);
void tcp_listeners_resume(tcp_link *link);
void tcp_listeners_close(tcp_link *link);

/* greeting.c */
tcp_peer *tcp_call(tcp_link *link, int rank); /* unless there has been contact */
void tcp_continue_call(tcp_peer *self);
void tcp_check_call(tcp_peer *self, double now);
void tcp_hear_guest(tcp_link *link, tcp_stranger *guest);

/* input.c */
void tcp_read(tcp_peer *self);

/* output.c */
link_result tcp_send(transport *base, int rank, const packet *sent, void *token);
void tcp_take_back(transport *base, int rank, void *token);
void tcp_write(tcp_peer *peer);
void tcp_watch_output(tcp_peer *peer);
void tcp_give_back_output(tcp_peer *peer, bool has_events);
void tcp_say_farewell(const tcp_peer *peer);
bool tcp_awaits_acknowledgement(const tcp_peer *peer);

#endif
