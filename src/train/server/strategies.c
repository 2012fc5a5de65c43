#include "train/server/strategies.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "comm/queue.h"
#include "train/server/roster.h"

static ddp_status prepare(ddp_buckets *set) {
    ddp_status status = roster_check(set);
    if (status != DDP_OK) return status;
    worker *self = calloc(1, sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot prepare for the servers");
    set->strategy_state = self;
    self->set = set;
    self->is_byteps = !set->strategy->holds_parameters;
    self->lost_link = self->stop_rank = -1;
    pthread_mutex_init(&self->lock, NULL);
    self->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (self->wake_fd < 0) return status_fail_errno(errno, "Cannot prepare for the servers");
    self->handed = (bucket **)calloc((size_t)set->bucket_count + 1, sizeof(bucket *));
    self->trips = calloc((size_t)set->bucket_count + 1, sizeof *self->trips);
    self->fates = calloc((size_t)set->comm->size, sizeof *self->fates);
    self->loads = calloc((size_t)set->tensor_count + 1, sizeof *self->loads);
    if (!self->handed || !self->trips || !self->fates || !self->loads)
        return status_fail_errno(ENOMEM, "Cannot prepare for the servers");
    return mates_prepare(self);
}

static ddp_status connect_to_servers(ddp_buckets *set) {
    ddp_status status = enrolment_connect(worker_of(set));
    if (status == DDP_OK) operations_open(worker_of(set));
    return status;
}

static void release(ddp_buckets *set) {
    worker *self = worker_of(set);
    if (!self) return;
    context_lock(set->comm->context);
    queue_close_locked(&self->queue);
    bool has_failed = set->comm->failure.status != DDP_OK;
    context_unlock(set->comm->context);
    courier_halt(self, true);
    if (self->own_server) server_destroy(self->own_server);
    /* A mate that is still in the failed step must go on finding that this rank has left. */
    if (self->board_memory && has_failed) arena_block_forget(self->board_memory);
    if (self->board_memory && !has_failed) arena_block_release(self->board_memory);
    if (self->wake_fd >= 0) close(self->wake_fd);
    parcel_release(&self->order);
    pool_empty(&self->pool);
    partition_free(&self->parts);
    pthread_mutex_destroy(&self->lock);
    void *const arrays[] = {
        self->links,          self->watched, self->mates, (void *)self->terms, self->multipliers,
        (void *)self->handed, self->trips,   self->found, self->fates,         self->loads};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) free(arrays[i]);
    free(self);
}

static int32_t find_not_finite(const ddp_buckets *set) {
    const worker *self = worker_of(set);
    int32_t first = -1;
    for (int32_t i = 0; i < self->parts.count; i++) {
        int32_t tensor = self->parts.slices[i].plan.tensor;
        if (self->found[i].not_finite && (first < 0 || tensor < first)) first = tensor;
    }
    return first;
}

static size_t state_bytes(const ddp_buckets *set) {
    const ddp_server *own = worker_of(set)->own_server;
    return own ? server_get_load(own).state_bytes : 0;
}

size_t workers_list_lost(ddp_buckets *set, int32_t *ranks, size_t capacity) {
    worker *self = worker_of(set);
    size_t count = 0;
    pthread_mutex_lock(&self->lock);
    for (int32_t rank = 0; rank < set->comm->size; rank++) {
        if (self->fates[rank] >= PEER_LOST && count++ < capacity) ranks[count - 1] = rank;
    }
    pthread_mutex_unlock(&self->lock);
    return count;
}

const strategy_functions parameter_server_strategy = {
    .name = "parameter server",
    .holds_parameters = true,
    .has_servers = true,
    .prepare = prepare,
    .connect = connect_to_servers,
    .release = release,
    .launch_locked = operations_launch_locked,
    .conclude_alone_locked = errands_conclude_alone_locked,
    .find_not_finite = find_not_finite,
    .prepare_update = errands_prepare_update,
    .launch_update_locked = errands_launch_update_locked,
    .gather_state = errands_gather_state,
    .load_state = errands_load_state,
    .state_bytes = state_bytes};

const strategy_functions byteps_strategy = {.name = "BytePS",
                                            .has_servers = true,
                                            .prepare = prepare,
                                            .connect = connect_to_servers,
                                            .release = release,
                                            .launch_locked = operations_launch_locked};
