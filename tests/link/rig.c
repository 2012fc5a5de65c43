#include "link/rig.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "link/shm/shm_link.h"
#include "link/tcp/card.h"
#include "link/tcp/tcp_link.h"
#include "link/ucx/trial.h"

struct rig {
    settings config;
    ucx_trial trial;
    arena *arena;
    job job;
    neighbours *neighbours;
    transport *link;
};

static ddp_status open_ucx(void *user, const network_choice *network, const void **address,
                           size_t *bytes) {
    rig *self = user;
    ddp_status status =
        ucx_link_create_for_trial(&self->config, network, self->arena, &self->trial, &self->link);
    if (status == DDP_OK) *address = ucx_link_address(self->link, bytes);
    return status;
}

static ddp_status open_sockets(void *user, const network_choice *network, const void **address,
                               size_t *bytes) {
    rig *self = user;
    ddp_status status = tcp_link_create(&self->config, network, self->arena, &self->link);
    if (status == DDP_OK) *address = tcp_link_address(self->link, bytes);
    return status;
}

ddp_status rig_open(rig_kind kind, const char *rdma_folder, rig **opened) {
    if (kind != RIG_SHM) {
        setenv("LIBDDP_HOST_RANKS", "1", 1);
        setenv("LIBDDP_INTERFACE", "lo", 1);
    }
    rig *self = *opened = calloc(1, sizeof *self);
    self->trial = (ucx_trial){.rdma_folder = rdma_folder, .pretends_rdma = kind == RIG_RDMA};
    const ddp_comm_options options = {.struct_size = sizeof options};
    const network_opener opener = {.open = kind == RIG_TCP ? open_sockets : open_ucx, .user = self};
    ddp_status status = settings_read(&self->config);
    log_set_level(self->config.log_level);
    if (status == DDP_OK) status = arena_create(&self->arena);
    if (status == DDP_OK) {
        status = job_join(&options, &self->config, arena_fd(self->arena), &opener, &self->job);
    }
    if (status == DDP_OK) status = neighbours_create(self->arena, &self->job, &self->neighbours);
    if (status != DDP_OK) return status;
    if (kind == RIG_TCP) return tcp_link_set_job(self->link, &self->job);
    if (kind != RIG_SHM) return ucx_link_set_job(self->link, &self->job);
    return shm_link_create(&self->job, self->arena, self->neighbours, &self->link);
}

void rig_close(rig *self) {
    if (self->link) self->link->functions->destroy(self->link);
    if (self->neighbours) neighbours_destroy(self->neighbours);
    if (self->arena) arena_release(self->arena);
    job_free(&self->job);
    free(self);
}

transport *rig_link(const rig *self) { return self->link; }

void *rig_allocate(rig *self, size_t bytes) {
    void *data = NULL;
    arena_allocate_for_user(self->arena, bytes, &data);
    return data;
}

void rig_free(void *data) { arena_free_for_user(data); }

bool rig_sleep(rig *self, double seconds) {
    doorbell *bell = &arena_get_header(self->arena)->bell;
    double end = clock_now() + seconds;
    uint32_t ticket = doorbell_arm(bell);
    if (!self->link->functions->progress(self->link) && self->link->functions->arm(self->link)) {
        doorbell_wait(bell, ticket, seconds);
    }
    doorbell_disarm(bell);
    return clock_now() < end;
}

char *rig_tube(rig *self, int peer) {
    char *root = (char *)arena_get_header(self->arena);
    return root + atomic_load(&neighbours_header(self->neighbours, peer)->tubes[self->job.rank]);
}

void rig_announce_tube(rig *self, int peer, uint64_t offset) {
    arena_header *theirs = neighbours_header(self->neighbours, peer);
    atomic_store(&theirs->tubes[self->job.rank], offset);
    atomic_fetch_add(&theirs->tube_count, 1);
}

int rig_port(const rig *self, int rank) { return tcp_card_of(&self->job.members[rank]).port; }

const void *rig_key(const rig *self, int rank) {
    return (const char *)self->job.members[rank].address + offsetof(tcp_card, key);
}
