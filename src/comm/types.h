/* Contexts, communicators, queues and work. Unless a field says otherwise, it is constant after
 * creation or guarded by its context's lock. Functions that end in _locked need that lock held. */
#ifndef DDP_COMM_TYPES_H
#define DDP_COMM_TYPES_H

#include <pthread.h>

#include "base/list.h"
#include "base/pool.h"
#include "base/settings.h"
#include "control/victim.h"
#include "engine/engine.h"
#include "kernels/cuda/gpu.h"
#include "link/post/post.h"
#include "link/shm/neighbours.h"

typedef struct attachment attachment;
typedef struct context context;
typedef struct flight flight;
typedef struct journey journey;
typedef struct queue queue;
typedef struct record record;

/* A function that waits for the callback thread. It lies in the struct that it belongs to. */
typedef struct callback {
    struct callback *next;
    void (*run)(void *owner); /* with no lock held */
    void *owner;
    ddp_comm *comm;
} callback;

/* A call whose arguments have been checked. */
typedef struct submission {
    double timeout; /* 0 for the communicator's */
    void *storage;  /* from the context's pool, or NULL; given back when the call ends */
    gpu *device;    /* NULL for host memory */
    gpu_stream stream;
    /* For a send or a receive: */
    int32_t peer, tag;
    ddp_message *message;

    collective call; /* last, since only the start of its label is copied */
} submission;

static inline void submission_copy(submission *target, const submission *source) {
    memcpy(target, source, offsetof(submission, call));
    collective_copy(&target->call, &source->call);
}

/* The library's own, which no receive of a user's takes. */
enum { TAG_OF_ANSWERS = (int32_t)POST_PRIVATE_TAG };

/* What goes with a message, for its receiver to compare. */
typedef struct message_note {
    int64_t device_bytes; /* if NCCL carries them, and the message is empty; else -1 */
    uint32_t dtype, label_hash;
    char label[LABEL_SHOWN];
} message_note;

/* The state of a send or a receive. */
typedef struct transfer {
    list node;
    batch batch;
    receipt receipt;
    message_note note;
    unsigned moves; /* of the batch, at the last check */
    double stalled; /* seconds without one */
} transfer;

struct ddp_work {
    ddp_comm *comm;
    ddp_work *next; /* in a queue, or among the spare handles */
    _Atomic ddp_status status;
    const char *message; /* of a status other than DDP_OK; set before the status */

    /* For the library's own operations; each may be NULL. */
    void (*on_start)(ddp_work *work);   /* with no lock held, once the queue's last one has ended */
    void (*on_success)(ddp_work *work); /* with no lock held, before the queue's next one starts */
    void (*on_end_locked)(ddp_work *work, ddp_status status); /* once the work is free for reuse */
    void *owner;
    bool awaits_callbacks; /* completes only after the callback thread has run something */
    bool is_held;          /* its queue does not start it yet */
    journey *journey;      /* while it is pending on a device; else NULL */

    int references; /* 0 for work that is not a handle, but lies on a stack or in its owner */
    ddp_work_fn user_callback;
    void *user;
    callback completion;

    record *record;        /* in the history, while it runs; else NULL */
    uint64_t record_count; /* as of then, which shows whether the ring has come round since */

    transfer transfer;
    submission submitted;
};

/* Something that has work, and that one thread at a time drives. */
typedef struct runner {
    struct runner *next;
    /* Lets go of the lock meanwhile, and ends with runner_requeue_locked or runner_rest_locked.
     * True if it moved. `now` is the time, or 0 to skip the checks that need it. */
    bool (*take_turn_locked)(struct runner *self, bool may_spin, double now);
} runner;

/* Runs operations on one channel, in the order of submission. */
struct queue {
    runner runner;
    ddp_comm *comm;
    queue *next_in_comm;
    const engine_functions *engine;
    channel *channel; /* NULL once the queue is closed */
    ddp_work *head, *tail;
    uint64_t completed;
    uint64_t bucket_set; /* that it belongs to, or 0 */

    /* These belong to the thread that drives it. */
    bool has_started;
    bool has_warned;
    uint64_t started_at; /* ticks */
    double checked_at;   /* 0 unless the head is blocked */
    double stalled;      /* seconds without progress */
    traffic traffic;
};

/* A communicator's sends and receives, which run in any order. */
typedef struct mailbag {
    runner runner;
    line *line; /* NULL once it is closed */
    list pending;
    double checked_at;
    bool has_warned;  /* since a message last completed */
    ddp_work *bereft; /* the first whose rank is gone without a word, */
    double news_due;  /* and until when a better cause is awaited */
} mailbag;

/* A ring of the last operations. */
typedef struct history {
    record *records;
    size_t capacity, next;
    uint64_t count;
    uint64_t first_tick; /* the same moment by three clocks */
    double first_second, first_date;
    double tick_seconds;
} history;

/* The ticks in which a communicator had an operation running, with and without a caller waiting. */
typedef struct stopwatch {
    uint64_t changed_at, waited, overlapped;
    int running, waiters;
} stopwatch;

/* The thread that looks after the devices, from the first one on. */
typedef struct device_watch {
    pthread_t thread;
    pthread_cond_t needed;
    bool is_running, is_asleep, has_news;
    list attachments;
} device_watch;

/* What a process holds for one job: memory, the other ranks, the engines and two threads. */
struct context {
    pthread_mutex_t lock;
    atomic_int references;
    job job;
    settings settings; /* its strings are not kept */
    char *token;       /* for servers; empty if there is none */
    victim_card victim_card;
    ddp_interrupted_fn interrupted;
    void *interrupted_user;
    arena *arena;
    doorbell *bell;
    pool pool;
    int open_comms; /* the context stops with the last */
    bool is_stopping;

    /* These are NULL once it has stopped. */
    neighbours *neighbours;
    post_office *office;
    engine *shm_engine, *p2p_engine;
    int office_users; /* threads that use the office for no work of an open communicator */

    runner *runnable, *runnable_tail; /* those with work that no thread is driving */
    int runnable_count;
    int busy_runners; /* with work, driven or not */
    int waiters; /* threads that wait, and drive meanwhile; the progress thread is not counted */
    double yield_seconds; /* if ranks outnumber their CPUs, in place of spinning; else 0 */
    double yields_from;   /* the time before which that is not worth it */
    double served_at;     /* when it last served the other ranks, which it does every tick */
    double pause, pause_ended_at; /* the last long gap in that, in which this rank did not run */
    pthread_cond_t progress_needed;
    pthread_t progress_thread;
    bool has_progress_thread;

    callback *callbacks, *callbacks_tail;
    pthread_cond_t callback_needed;
    pthread_t callback_thread;
    bool has_callback_thread; /* until it has run its last callback */

    device_watch watch;
    _Atomic uint64_t bytes_to_servers, bytes_from_servers; /* over TCP */

    ddp_work *spare_handles;
    int handles_in_use;

    history history;
    bool has_unreported_failure;
    char *timeline_folder; /* or NULL */
    pthread_mutex_t timeline_lock;
    int serial; /* among the process's contexts */
    uint32_t comms_made;
    list in_guarded; /* under a lock of exit.c */
};

/* How often a list of ranks has been given to ddp_comm_subset. */
typedef struct subset_count {
    uint64_t list_hash, uses;
} subset_count;

struct ddp_comm {
    context *context;
    atomic_int references; /* the user's, and one for each handle and waiting callback */
    uint64_t id;           /* the same on its ranks, and on no other communicator of the job */
    uint32_t serial;       /* among this rank's communicators of the job */
    int32_t rank, size;
    double timeout;
    team team;
    engine *engine; /* for its channels: on one host, that of shared memory */
    queue order;    /* the communicator's own queue */
    queue *queues;  /* that and its bucket sets' */
    mailbag mail;
    attachment *_Atomic device; /* NULL until it is first used with one; then constant */
    int waiting_callbacks;      /* posted, and not yet returned */
    bool is_destroyed;          /* from the start of destroy */
    bool is_closed;             /* from its end */
    failure failure;            /* written once */
    ddp_counters counters;
    stopwatch times;
    atomic_bool is_stop_requested;
    bool has_shrunk;

    uint64_t sets_committed, splits;
    subset_count *subsets;
    size_t subset_count;
    ddp_comm *origin; /* while it is being derived from that one */
};

static inline void context_lock(context *self) { pthread_mutex_lock(&self->lock); }
static inline void context_unlock(context *self) { pthread_mutex_unlock(&self->lock); }

#endif
