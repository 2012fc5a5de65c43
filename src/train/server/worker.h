/* A worker's side of a bucket set that has servers.
 *
 * A thread of the set's own, the courier, moves the bytes. What the set waits for is an operation
 * in one more queue of its communicator, so it is driven, timed, recorded and failed like any. */
#ifndef DDP_TRAIN_SERVER_WORKER_H
#define DDP_TRAIN_SERVER_WORKER_H

#include <poll.h>

#include "control/waiter.h"
#include "control/wire.h"
#include "train/server/partition.h"
#include "train/server/server.h"
#include "train/server/stream.h"
#include "train/server/window.h"
#include "train/strategy.h"

typedef struct worker worker;

typedef struct server_link {
    worker *owner;
    server_address address;
    int32_t sponsor; /* the first rank that has named it, or that runs it */
    bool is_shared;  /* it is a thread of the sponsor's */
    int32_t pid;
    stream link;
    parcel *body;    /* of the frame that is being read, unless that has a place in the set */
    int64_t awaited; /* answers */
    int32_t door;    /* its port for other hosts, as its last DONE said */

    ddp_status told_status; /* of a FAILURE; else DDP_OK */
    char told[256];

    bool is_pinged;
    double silence;         /* seconds since then in which no byte has moved */
    uint64_t bytes_checked; /* sent and received, at the last look */
    uint64_t bytes_counted[2];
    int32_t awaited_rank; /* for which it says that it waits, or -1 */
    bool awaits_push;
    uint64_t progress;
} server_link;

/* In shared memory, for BytePS. Each counts buckets. */
typedef struct board {
    _Atomic uint64_t landed; /* the slices that this rank carries hold their sums */
    _Atomic uint64_t copied; /* and it has fetched the others */
    atomic_bool has_left;
} board;

/* A rank of this host, this one included. */
typedef struct mate {
    int32_t rank;
    char *data;
    board *board;
} mate;

typedef struct bucket_trip {
    ddp_work gate;
    int32_t unanswered; /* slices */
} bucket_trip;

/* An operation that is no bucket's. */
typedef struct errand {
    ddp_work work;
    /* Makes the requests whose answers complete it, with the worker's lock held. */
    void (*send)(worker *self);
} errand;

typedef enum { PEER_PRESENT, PEER_LEFT, PEER_LOST, PEER_LOST_AND_REPORTED } peer_fate;

struct worker {
    ddp_buckets *set;
    bool is_byteps;
    server_link *links;
    int32_t link_count;
    bool has_shared_servers;
    ddp_server *own_server; /* or NULL */
    partition parts;
    int32_t source, source_count;

    /* In BytePS the ranks of a host are one source. Otherwise a rank is its own only mate. */
    mate *mates;
    int32_t mate_count, place;
    arena_block *board_memory;
    const void **terms; /* scratch for the sum over the mates, as are the multipliers */
    double *multipliers;

    /* Buckets are numbered over all steps in the order of launch, without those withdrawn. */
    bucket **handed; /* a ring */
    bucket_trip *trips;
    reduce_stats *found; /* by slice */
    _Atomic uint64_t handed_count, landed_count;
    _Atomic int64_t awaited;   /* answers from all servers */
    _Atomic int32_t lost_link; /* the first whose end fails this worker, or -1 */

    pthread_t courier;
    bool has_courier;
    atomic_bool is_halted;
    int wake_fd;

    /* Guards the links and what follows, and is never held while the context's is taken. */
    pthread_mutex_t lock;
    pool pool;
    struct pollfd *watched;
    uint64_t pushed_count; /* buckets whose slices have all been sent */
    int32_t next_slice;    /* within the next one */
    window window;
    uint64_t moves; /* counts whatever gets this worker further */
    uint8_t *fates; /* a peer_fate by rank */
    int32_t stop_rank;
    bool takes_parameters, takes_state;

    /* These belong to the thread that drives the queue. */
    queue queue;
    ddp_work *running;
    uint64_t done_count;    /* buckets */
    uint64_t moves_checked; /* as of the last inspection, and the queue's stall then */
    double stall_checked;
    double suspected_at; /* when a loss was first seen whose cause may yet be told; else 0 */
    bool has_warned;

    /* For a parameter server: */
    errand errands[2];
    parcel *order;   /* the body of the next update */
    uint64_t *loads; /* by tensor: the caller's so far */
    bool has_sent_parameters;
    uint64_t settled_step;
    int32_t tensor; /* whose state is being gathered or loaded */
    ddp_optimizer_state state;
};

static inline worker *worker_of(const ddp_buckets *set) { return set->strategy_state; }

static inline int32_t link_index(const server_link *to) { return (int32_t)(to - to->owner->links); }

/* enrolment.c. Collective: finds out who the servers are, connects, and gives them their slices. */
ddp_status enrolment_connect(worker *self);

/* dial.c: tries until the deadline. `at` is where this rank can reach the server. */
ddp_status dial_server(server_link *to, const server_address *at, const char *token,
                       const greeting *hello, waiter *wait);
/* Before the courier runs: waits until every request has its answer. */
ddp_status dial_await_answers(worker *self, waiter *wait);

/* link.c. Both need the lock. A request is a frame that gets one last answer. */
void link_request(server_link *to, frame head, const void *body);
void link_request_with_parcel(server_link *to, frame head, parcel *body);
void link_receive(server_link *from);
void link_watch(const server_link *from, struct pollfd *watched);
/* Appends such as "server 1 (node-b:7000, pid 4711)". */
void link_append_server(failure *cause, const server_link *named);
/* Appends a sentence on a link that has ended, and gives the status. */
ddp_status link_explain_end(const server_link *ended, failure *cause);

/* courier.c */
ddp_status courier_start(worker *self);
void courier_wake(const worker *self);
void courier_hand_over(worker *self, bucket *next);
/* Ends the thread and the connections. Does nothing the second time. */
void courier_halt(worker *self, bool says_goodbye);

/* mates.c */
ddp_status mates_prepare(worker *self);
/* The offsets are in the rank's arena. */
ddp_status mates_meet(worker *self, int32_t place, uint64_t data_offset, uint64_t board_offset);
/* Leaves this source's term of the sum in the slice, and gives what that has to be multiplied by.
 */
double mates_add_up(worker *self, const slice *carried, reduce_stats *stats);
/* For the next bucket, once this rank's slices have landed. */
engine_step mates_share(worker *self, const bucket *whole, traffic *moved);
/* One that holds that up, or -1. */
int32_t mates_find_awaited(const worker *self, bool *is_gone);
void mates_leave(worker *self);

static inline int32_t slice_carrier(const slice *carried, int32_t mate_count) {
    return carried->stripe % mate_count;
}

/* operations.c */
void operations_open(worker *self);
void operations_launch_locked(bucket *next);

/* errands.c: a parameter server's part of the strategy. */
void errands_conclude_alone_locked(ddp_buckets *set);
ddp_status errands_prepare_update(ddp_buckets *set);
void errands_launch_update_locked(ddp_buckets *set);
ddp_status errands_gather_state(ddp_buckets *set, int32_t index, ddp_optimizer_state *state);
ddp_status errands_load_state(ddp_buckets *set, int32_t index, const ddp_optimizer_state *state);

#endif
