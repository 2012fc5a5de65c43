/* The lives of the engine, its channels and its workbenches. */
#include <errno.h>
#include <stdlib.h>

#include "engine/p2p/channel.h"

static void free_scratch(workbench *bench) {
    if (bench->block) {
        arena_block_release(bench->block);
    } else {
        free(bench->scratch);
    }
    bench->block = NULL;
    bench->scratch = NULL;
    bench->scratch_bytes = 0;
}

static ddp_status grow_scratch(p2p_engine *owner, workbench *bench, size_t least) {
    size_t bytes = 4 * KIB;
    while (bytes < least) bytes *= 2;
    free_scratch(bench);
    if (owner->arena) {
        ddp_status status = arena_allocate(owner->arena, bytes, &bench->block);
        if (status != DDP_OK) return status;
    }
    bench->scratch = bench->block ? bench->block->data : malloc(bytes);
    if (!bench->scratch) return status_fail_errno(ENOMEM, "Cannot allocate scratch memory");
    bench->scratch_bytes = bytes;
    return DDP_OK;
}

ddp_status workbench_borrow(channel *self, size_t scratch_bytes) {
    p2p_engine *owner = self->engine;
    pthread_mutex_lock(&owner->lock);
    workbench *bench = owner->idle_benches;
    if (bench) owner->idle_benches = bench->next;
    pthread_mutex_unlock(&owner->lock);
    if (!bench) bench = calloc(1, sizeof *bench);
    if (!bench) return status_fail_errno(ENOMEM, "Cannot allocate scratch memory");
    self->bench = bench;
    return scratch_bytes > bench->scratch_bytes ? grow_scratch(owner, bench, scratch_bytes)
                                                : DDP_OK;
}

void workbench_return(channel *self) {
    p2p_engine *owner = self->engine;
    if (!self->bench) return;
    pthread_mutex_lock(&owner->lock);
    self->bench->next = owner->idle_benches;
    owner->idle_benches = self->bench;
    pthread_mutex_unlock(&owner->lock);
    self->bench = NULL;
}

static void close_channel(channel *self) {
    if (self->line) line_close(self->line);
    reducer_free(&self->reducer);
    free(self->opening.steps);
    free(self);
}

static ddp_status open_channel(engine *base, uint64_t id, const team *ranks, channel **opened,
                               channel_address *address) {
    p2p_engine *owner = (p2p_engine *)base;
    channel *self = calloc(1, sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot open a channel");
    self->engine = owner;
    self->team = ranks;
    self->opening.steps = schedule_make(ranks, &self->opening.count);
    ddp_status status =
        self->opening.steps && reducer_init(&self->reducer, owner->kernels, ranks->size)
            ? line_open(owner->office, id, ranks, &self->line)
            : status_fail_errno(ENOMEM, "Cannot open a channel");
    if (status != DDP_OK) {
        close_channel(self);
        return status;
    }
    *opened = self;
    *address = 0; /* the id is enough */
    return DDP_OK;
}

static ddp_status connect_channel(channel *self, const channel_address *by_rank) {
    (void)self, (void)by_rank;
    return DDP_OK;
}

static void find_late(channel *self, bool *by_rank) { line_find_late(self->line, by_rank); }

static pace find_slowest(channel *self) {
    return (pace){atomic_load(&self->least_waited), atomic_load(&self->slowest)};
}

/* A clean end is told only to the ranks that ask, since it ends nothing for the others. */
static void leave_channel(channel *self, uint64_t completed, const failure *cause) {
    line_leave(self->line, completed, cause, cause ? sizeof *cause : 0, cause != NULL);
}

static void destroy_engine(engine *base) {
    p2p_engine *self = (p2p_engine *)base;
    while (self->idle_benches) {
        workbench *idle = self->idle_benches;
        self->idle_benches = idle->next;
        free_scratch(idle);
        free(idle);
    }
    pthread_mutex_destroy(&self->lock);
    free(self);
}

static const engine_functions functions = {
    .open = open_channel,
    .connect = connect_channel,
    .start = p2p_start,
    .advance = p2p_advance,
    .inspect = p2p_inspect,
    .find_late = find_late,
    .abandon = p2p_abandon,
    .leave = leave_channel,
    .find_failure = p2p_find_failure,
    .find_slowest = find_slowest,
    .close = close_channel,
    .destroy = destroy_engine,
};

ddp_status p2p_engine_create(post_office *office, arena *own, const kernel_set *kernels,
                             plan_rules rules, engine **created) {
    p2p_engine *self = malloc(sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot create an engine");
    *self = (p2p_engine){
        .base = {&functions}, .office = office, .arena = own, .kernels = kernels, .rules = rules};
    self->rules.largest_letter = post_largest_letter(office);
    pthread_mutex_init(&self->lock, NULL);
    *created = &self->base;
    return DDP_OK;
}
