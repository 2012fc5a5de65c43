/* Contexts, communicators, queues and work. Unless a field says otherwise, it is constant after
 * creation or guarded by its context's lock. Functions that end in _locked need that lock held. */
#ifndef DDP_COMM_TYPES_H
#define DDP_COMM_TYPES_H

#include <pthread.h>

#include "base/settings.h"
#include "engine/engine.h"
#include "link/shm/neighbours.h"

typedef struct context context;
typedef struct queue queue;

/* A function that waits for the callback thread. It lies in the struct that it belongs to. */
typedef struct callback {
    struct callback *next;
    void (*run)(void *owner); /* with no lock held */
    void *owner;
} callback;

struct ddp_work {
    ddp_comm *comm;
    ddp_work *next; /* in a queue, or among the spare handles */
    _Atomic ddp_status status;
    const char *message; /* of a status other than DDP_OK; set before the status */
    double timeout;

    /* For the library's own operations; each may be NULL. */
    void (*on_success)(ddp_work *work); /* with no lock held, before the queue's next one starts */
    void (*on_end_locked)(ddp_work *work, ddp_status status); /* once the work is free for reuse */
    void *owner;
    bool awaits_callbacks; /* completes only after the callback thread has run something */

    int references; /* 0 for work that is not a handle, but lies on a stack or in its owner */
    ddp_work_fn user_callback;
    void *user;
    callback completion;

    collective call;
};

/* Runs operations on one channel, in the order of submission. */
struct queue {
    ddp_comm *comm;
    queue *next_in_comm;
    channel *channel; /* NULL once the queue is closed */
    ddp_work *head, *tail;
    uint64_t completed;
    queue *next_runnable;

    /* These belong to the thread that has taken the queue off the runnable list. */
    bool has_started;
    bool has_warned;
    double checked_at; /* 0 unless the head is blocked */
    double stalled;    /* seconds without progress */
    traffic traffic;
};

/* What a process holds for one job: memory, the other ranks, an engine and two threads. */
struct context {
    pthread_mutex_t lock;
    atomic_int references;
    job job;
    settings settings; /* its strings are not kept */
    ddp_interrupted_fn interrupted;
    void *interrupted_user;
    arena *arena;
    doorbell *bell;
    neighbours *neighbours; /* NULL once stopped, as is the engine */
    engine *engine;
    bool is_stopping;

    queue *runnable, *runnable_tail; /* queues with work that no thread is driving */
    int runnable_count;
    int busy_queues; /* with work, driven or not */
    int waiters; /* threads that wait, and drive meanwhile; the progress thread is not counted */
    pthread_cond_t progress_needed;
    pthread_t progress_thread;
    bool has_progress_thread;

    callback *callbacks, *callbacks_tail;
    pthread_cond_t callback_needed;
    pthread_t callback_thread;
    bool has_callback_thread; /* until it has run its last callback */

    ddp_work *spare_handles;
};

struct ddp_comm {
    context *context;
    atomic_int references; /* the user's, and one for each work handle and bucket set */
    int32_t rank, size;
    queue order;   /* the communicator's own queue */
    queue *queues; /* that and its bucket sets' */
    uint64_t channels_opened;
    bool is_destroyed;
    failure failure; /* written once */
    ddp_counters counters;
};

static inline void context_lock(context *self) { pthread_mutex_lock(&self->lock); }
static inline void context_unlock(context *self) { pthread_mutex_unlock(&self->lock); }

#endif
