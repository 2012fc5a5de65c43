/* An engine runs collectives on channels. A channel runs one at a time, as a state machine that
 * never blocks, and is driven by one thread at a time. */
#ifndef DDP_ENGINE_ENGINE_H
#define DDP_ENGINE_ENGINE_H

#include "engine/failure.h"
#include "engine/reducer.h"

typedef struct engine engine;
typedef struct channel channel;

/* How the other ranks find one rank's end of a channel. */
typedef uint64_t channel_address;

typedef enum { STEP_BLOCKED, STEP_MOVED, STEP_DONE, STEP_FAILED } engine_step;

/* The rank that has waited least is the one for which the others wait. */
typedef struct pace {
    double waited; /* seconds */
    int64_t rank;
} pace;

static inline pace pace_of_slower(pace one, pace other) {
    if (one.waited != other.waited) return one.waited < other.waited ? one : other;
    return one.rank < other.rank ? one : other;
}

typedef struct engine_functions {
    /* Opens this rank's end. All ranks of the team give the same id, and never give one twice.
     * Channel 0 is the whole job's, and is connected from the start. The team stays until close. */
    ddp_status (*open)(engine *self, uint64_t id, const team *ranks, channel **opened,
                       channel_address *address);
    ddp_status (*connect)(channel *self, const channel_address *by_rank);

    /* The call stays in use until it is done or abandoned. Numbers count from 1, without gaps. */
    void (*start)(channel *self, collective *call, uint64_t number);
    /* Does a bounded amount of work. When it is blocked, the rank's doorbell rings once it is not.
     */
    engine_step (*advance)(channel *self, traffic *moved, failure *cause);
    /* The checks that are too slow for advance, while it is blocked: true if it cannot complete. */
    bool (*inspect)(channel *self, failure *cause);
    /* Marks the ranks for which it is blocked. */
    void (*find_late)(channel *self, bool *by_rank);
    /* After leave: gives up the running call, whose buffers no other rank can write afterwards. */
    void (*abandon)(channel *self);

    /* These three may be called while another thread drives. */
    /* Fails the other ranks' operations after number `completed`. The cause may be NULL. */
    void (*leave)(channel *self, uint64_t completed, const failure *cause);
    /* True if another rank has left with a cause. */
    bool (*find_failure)(channel *self, failure *cause);
    /* As of a recent call. */
    pace (*find_slowest)(channel *self);

    /* Leaves first, unless that is done. */
    void (*close)(channel *self);
    /* After every channel is closed. */
    void (*destroy)(engine *self);
} engine_functions;

/* The first member of each engine's own struct. */
struct engine {
    const engine_functions *functions;
};

#endif
