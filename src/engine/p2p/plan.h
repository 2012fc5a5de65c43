/* The cost model. A plan depends only on what all ranks agree on, so they all make the same. */
#ifndef DDP_ENGINE_P2P_PLAN_H
#define DDP_ENGINE_P2P_PLAN_H

#include "base/numbers.h"
#include "base/settings.h"
#include "engine/collective.h"
#include "link/team.h"

/* For one running operation. */
#define PLAN_MOST_SCRATCH (16 * MIB)

typedef enum method {
    METHOD_NONE,     /* there is no data */
    METHOD_GATHER,   /* the opening brings every input to every rank */
    METHOD_COMBINE,  /* the opening reduces the inputs on its way */
    METHOD_PIPELINE, /* after it, chunks go to an owner, which spreads the result */
    METHOD_DIRECT,   /* after it, each block goes straight to its receiver */
    METHOD_COUNT
} method;

/* The settings that decide a plan. */
typedef struct plan_rules {
    algorithm_choice choice;
    thresholds thresholds;
    size_t largest_letter; /* the engine takes it from its office */
} plan_rules;

typedef struct plan {
    method method;
    const topology *hosts; /* for a pipeline */
    int groups;            /* of those hosts: see route.h */
    size_t chunk_bytes;    /* likewise */
    /* For a varied call: the room for each rank's pack in the opening, or 0. The method is for
     * when some rank's blocks do not fit. */
    size_t pack_bytes;
    double seconds[METHOD_COUNT]; /* estimates; 0 for a method that cannot serve the call */
} plan;

/* Two ranks on two hosts: nothing is passed on, so each sends only what the other needs. */
static inline bool plan_is_for_pair(const team *ranks) {
    return ranks->size == 2 && ranks->hosts.host_count == 2;
}

plan plan_make(const collective *call, const team *ranks, plan_rules rules);

/* Says which method was chosen, and why, in the debug log. */
void plan_log(const plan *self, const collective *call, uint64_t number, const team *ranks,
              plan_rules rules);

#endif
