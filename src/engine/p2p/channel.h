/* What the files of the engine for several hosts have in common.
 *
 * Every operation starts with the opening, which depends on the team alone. It compares the calls
 * and carries the data of small ones. Larger ones go on with tasks.
 *
 * The tasks of a pair's call with a root have a head start: they send while the opening is on its
 * way, which is one exchange there. They receive, and write their output, only once it has ended.
 */
#ifndef DDP_ENGINE_P2P_CHANNEL_H
#define DDP_ENGINE_P2P_CHANNEL_H

#include <pthread.h>

#include "base/limits.h"
#include "engine/p2p/p2p_engine.h"
#include "engine/p2p/plan.h"
#include "engine/p2p/testimony.h"

/* A part of a block, and who has it and wants it. */
enum { EVERY_RANK = -1 };
typedef struct piece {
    size_t bytes;
    const char *in; /* NULL unless this rank is a source */
    char *out;      /* NULL unless it is a target */
    int source, target;
    int owner_host; /* which has the result first, and gives it to the others */
    int rail;       /* picks the rank of each host that carries the piece */
} piece;

/* A piece of a pipeline, or a direct exchange with the two ranks at one distance. */
typedef struct task {
    uint64_t index;
    int stage;
    piece piece;
    char *scratch;
    size_t scratch_end;  /* in the count of all scratch that the operation has taken */
    const char *partial; /* this host's part of a reduction */
    batch collected, forwarded, spread, sent;
    uint64_t sizes[2]; /* that it gives and that it is told, in a check of the counts */
} task;

enum { MOST_TASKS = 512 };

/* Memory that a channel borrows for one operation. */
typedef struct workbench {
    struct workbench *next;
    arena_block *block; /* NULL if the scratch is from the heap */
    char *scratch;
    size_t scratch_bytes;
    task tasks[MOST_TASKS];
} workbench;

typedef struct p2p_engine {
    engine base;
    post_office *office;
    arena *arena;
    const kernel_set *kernels;
    plan_rules rules;
    pthread_mutex_t lock;
    workbench *idle_benches;
} p2p_engine;

/* Ranks by their positions in the topology's by_host. */
typedef struct rank_range {
    int begin, end;
} rank_range;

/* One step of the opening, with one other rank. */
typedef struct exchange {
    int peer;
    bool gives, takes;
    bool takes_result; /* of all ranks, in place of what this one has */
    rank_range given, taken;
} exchange;

typedef struct opening {
    int next, count; /* steps */
    bool is_posted, has_placed_own;
    batch traffic;
    unsigned moves; /* of that, at the last look */
    receipt receipt;
    testimony own, theirs;
    const char *held; /* in a combine: the sum so far */
    char *packs;      /* those that are known so far */
    size_t packs_bytes;
    exchange *steps;
} opening;

typedef struct task_functions {
    /* Prepares the next task, and says how much scratch it needs. False after the last. */
    bool (*describe)(channel *self, task *next, size_t *scratch_bytes);
    void (*start)(channel *self, task *started);
    /* Takes the next stage if its messages have come: true if so. Optional. */
    bool (*proceed)(channel *self, task *running);
    /* When its messages are through: true if it found a cause to fail. Optional. */
    bool (*find_fault)(const channel *self, const task *finished, failure *cause);
} task_functions;

extern const task_functions pipeline_tasks, direct_tasks, count_check_tasks;

typedef struct held_receive {
    batch *follower;
    int from;
    uint64_t tag;
    char *data;
    size_t bytes;
} held_receive;

/* A pair's pipeline runs the fewest tasks at a time. Each has one receive, and a direct exchange
 * has two in all. */
enum { FEWEST_TASKS = 4, MOST_HELD_RECEIVES = FEWEST_TASKS };

/* Tasks start and retire in order, which is the same on all ranks. So the oldest of all is always
 * running everywhere, and no window is too small. */
typedef struct task_window {
    const task_functions *functions;
    uint64_t retired, started, width;
    bool has_next, is_exhausted; /* the next is described, but has no scratch yet; none is left */
    bool is_ahead;               /* of the end of the opening */
    int held_count;
    size_t next_scratch_bytes;
    size_t scratch_taken, scratch_freed;
    unsigned moves;
    int block;   /* where a pipeline's next piece lies: in which block, */
    size_t row;  /* and as which of its chunks */
    size_t rows; /* of the longest block */
} task_window;

typedef enum { PHASE_NEW, PHASE_OPENING, PHASE_TASKS, PHASE_AWAITING_NEWS } operation_phase;

struct channel {
    p2p_engine *engine;
    const team *team;
    line *line;
    reducer reducer;
    _Atomic double least_waited; /* and by whom, as the last opening showed */
    atomic_int slowest;

    /* The running operation. */
    collective *call;
    uint64_t number;
    plan plan;
    operation_phase phase;
    workbench *bench;
    opening opening;
    task_window window;
    held_receive held[MOST_HELD_RECEIVES];
    failure suspicion; /* the cause to give if no other rank tells a better one by news_due */
    double news_due;
};

/* p2p_engine.c: leaves at least that much scratch in self->bench. */
ddp_status workbench_borrow(channel *self, size_t scratch_bytes);
void workbench_return(channel *self);

/* operation.c */
void p2p_start(channel *self, collective *call, uint64_t number);
engine_step p2p_advance(channel *self, traffic *moved, failure *cause);
bool p2p_inspect(channel *self, failure *cause);
bool p2p_find_failure(channel *self, failure *cause);
void p2p_abandon(channel *self);
engine_step p2p_fail_for(channel *self, int rank, failure *cause);

/* schedule.c: this rank's steps in every opening. NULL if memory has run out. */
exchange *schedule_make(const team *ranks, int *count);

/* opening.c */
ddp_status opening_start(channel *self);
engine_step opening_advance(channel *self, failure *cause);
void opening_deliver(channel *self);

/* packs.c */
ddp_status packs_start(channel *self);
char *packs_inbox(const channel *self, rank_range ranks, size_t *room);
bool packs_take(channel *self, const exchange *step, size_t bytes); /* false if malformed */
bool packs_deliver(channel *self);                                  /* as pack_deliver */

/* tasks.c */
ddp_status tasks_start(channel *self, const task_functions *functions, bool is_ahead);
void tasks_end_head_start(channel *self);
void tasks_receive(channel *self, batch *follower, int from, uint64_t tag, char *data,
                   size_t bytes);
engine_step tasks_advance(channel *self, failure *cause);

typedef enum { TAG_OPENING, TAG_COLLECT, TAG_FORWARD, TAG_SPREAD } tag_stage;

/* The counts may wrap: no message outlives its operation, or a window of tasks. */
static inline uint64_t tag_of(const channel *self, tag_stage stage, uint64_t index) {
    return (self->number & 0xFFFFFF) << 36 | (uint64_t)stage << 32 | (uint32_t)index;
}

static inline bool batch_has_succeeded(const batch *self) {
    return atomic_load(&self->pending) == 0 && atomic_load(&self->failed_for) == 0;
}

#endif
