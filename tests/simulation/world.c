#include "simulation/world.h"

#include <stdlib.h>

#include "engine/p2p/p2p_engine.h"
#include "simulation/network.h"

enum { MOST_CALLS = 16 };

typedef struct {
    job job;
    team team;
    doorbell bell;
    post_office *office;
    engine *engine;
    channel *channel;
    collective calls[MOST_CALLS];
    int submitted, completed;
    bool has_started;
    failure failure;
} simulated_rank;

struct world {
    int size;
    network *network;
    job_member *members;
    simulated_rank ranks[];
};

static void must(bool holds) {
    if (!holds) abort();
}

static void open_rank(world *self, int rank, plan_rules rules) {
    simulated_rank *own = &self->ranks[rank];
    const kernel_set *kernels = NULL;
    channel_address unused = 0;
    own->job = (job){rank, self->size, self->members};
    must(kernels_select("auto", &kernels) == DDP_OK);
    must(team_init(&own->team, &own->job, NULL, self->size) == DDP_OK);
    must(post_create(&own->job, network_link(self->network, rank, false),
                     network_link(self->network, rank, true), &own->bell, kernels,
                     &own->office) == DDP_OK);
    must(p2p_engine_create(own->office, NULL, kernels, rules, &own->engine) == DDP_OK);
    must(own->engine->functions->open(own->engine, 0, &own->team, &own->channel, &unused) ==
         DDP_OK);
}

world *world_create(const int *host_of, int size, const char *algorithm, uint64_t seed) {
    world *self = calloc(1, sizeof *self + (size_t)size * sizeof *self->ranks);
    must(self);
    self->size = size;
    self->network = network_create(host_of, size, seed);
    self->members = calloc((size_t)size, sizeof *self->members);
    must(self->members);
    for (int rank = 0; rank < size; rank++) {
        int32_t *first = &self->members[rank].host_id;
        while (host_of[*first] != host_of[rank]) ++*first;
    }
    settings defaults;
    must(settings_read(&defaults) == DDP_OK);
    plan_rules rules = {.choice = ALGORITHM_AUTO, .thresholds = defaults.thresholds};
    if (strcmp(algorithm, "relays") == 0) {
        algorithm = "bandwidth";
        rules.thresholds.direct_hosts = 1;
    }
    while (strcmp(algorithm_name(rules.choice), algorithm) != 0)
        must(++rules.choice <= ALGORITHM_BANDWIDTH);
    for (int rank = 0; rank < size; rank++) open_rank(self, rank, rules);
    return self;
}

/* An office waits a moment for its last packets, so they are delivered first. */
void world_destroy(world *self) {
    network_drop_seed(self->network);
    do {
        for (int rank = 0; rank < self->size; rank++) post_serve(self->ranks[rank].office);
    } while (network_deliver(self->network));
    for (simulated_rank *own = self->ranks; own < self->ranks + self->size; own++) {
        const engine_functions *run = own->engine->functions;
        if (own->has_started) run->abandon(own->channel);
        run->close(own->channel);
        run->destroy(own->engine);
        post_destroy(own->office);
        team_free(&own->team);
    }
    network_destroy(self->network);
    free(self->members);
    free(self);
}

void world_submit(world *self, int rank, const world_call *call) {
    simulated_rank *own = &self->ranks[rank];
    uint8_t kind = COLLECTIVE_ALLREDUCE;
    while (strcmp(collective_shapes[kind].name, call->kind) != 0)
        must(++kind <= COLLECTIVE_BARRIER);
    must(own->submitted - own->completed < MOST_CALLS);
    const signature agreed = {.kind = kind,
                              .dtype = (uint8_t)call->dtype,
                              .op = (uint8_t)call->op,
                              .root = call->root,
                              .count = call->count};
    collective_init(&own->calls[own->submitted++ % MOST_CALLS], agreed, call->in, call->out);
}

static bool has_work(const simulated_rank *own) {
    return own->completed < own->submitted && own->failure.status == DDP_OK;
}

static bool take_turn(simulated_rank *own) {
    if (!has_work(own)) return post_progress(own->office);
    const engine_functions *run = own->engine->functions;
    if (!own->has_started)
        run->start(own->channel, &own->calls[own->completed % MOST_CALLS],
                   (uint64_t)own->completed + 1);
    traffic moved = {0};
    failure cause;
    engine_step step = run->advance(own->channel, &moved, &cause);
    own->has_started = step != STEP_DONE;
    own->completed += step == STEP_DONE;
    if (step == STEP_FAILED) {
        own->failure = cause;
        run->leave(own->channel, (uint64_t)own->completed, &cause);
    }
    return step != STEP_BLOCKED || post_progress(own->office);
}

int world_run(world *self) {
    for (int deliveries = 0;; deliveries++) {
        bool may_move = false;
        bool any_has_work = false;
        bool any_has_failed = false;
        for (simulated_rank *own = self->ranks; own < self->ranks + self->size; own++) {
            bool is_blocked = false;
            while (!is_blocked && network_random(self->network, 3) < 2) {
                is_blocked = !take_turn(own);
                may_move |= !is_blocked;
            }
            any_has_work |= has_work(own);
            any_has_failed |= own->failure.status != DDP_OK;
        }
        if (!any_has_work) return any_has_failed ? -1 : deliveries;
        may_move |= network_deliver(self->network);
        for (int rank = 0; !may_move && rank < self->size; rank++)
            may_move = take_turn(&self->ranks[rank]);
        if (!may_move && !network_deliver(self->network)) return -1;
    }
}

const char *world_failure(const world *self, int rank) { return self->ranks[rank].failure.message; }

far_traffic world_traffic(const world *self, int rank) {
    return network_traffic_of(self->network, rank);
}
