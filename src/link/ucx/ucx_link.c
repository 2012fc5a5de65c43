#include "link/ucx/ucx_link.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/status.h"
#include "link/ucx/connection.h"
#include "link/ucx/find.h"
#include "link/ucx/headroom.h"
#include "link/ucx/library.h"
#include "link/ucx/memory.h"
#include "link/ucx/transfer.h"
#include "link/ucx/trial.h"
#include "link/ucx/tuning.h"
#include "link/ucx/ucx_log.h"

#define PULL_LIMIT (4 * MIB)
#define RDMA_FOLDER "/sys/class/infiniband"

/* Bounds on waits that end at once unless UCX or a network card is stuck. */
#define CUT_SECONDS 1.0
#define LEAVE_SECONDS 0.2

/* Probes come in bursts, one for each awaited peer, and with long pauses when nobody waits. */
#define LEAST_PROBE_GAP 0.01
#define MOST_PROBE_GAP 0.5

static bool progress(transport *base) {
    ucx_link *self = (ucx_link *)base;
    bool has_moved = ucx.ucp_worker_progress(self->node.worker) > 0;
    for (ucx_hail hail; has_moved && ucx_hail_take(self->node.worker, &hail);) {
        ucx_on_hail(self, hail);
    }
    while (self->finished || self->in_need) {
        has_moved = true;
        ucx_transfers_report(self);
        ucx_peers_attend(self);
    }
    if (self->has_new_sockets) {
        self->has_new_sockets = false;
        ucx_sockets_find_watched(&self->sockets);
    }
    self->is_settled = !has_moved;
    return has_moved;
}

static bool arm(transport *base) {
    ucx_link *self = (ucx_link *)base;
    if (!self->is_settled || ucx.ucp_worker_arm(self->node.worker) == UCX_ERROR_BUSY) return false;
    waker_arm(&self->waker);
    return true;
}

static void probe(transport *base, int rank) {
    ucx_link *self = (ucx_link *)base;
    /* Only a connection shows the death of a rank that has never sent anything. */
    if (rank >= 0) ucx_peer_open(self, rank);
    double now = clock_now();
    double gap = now - self->last_probe;
    if (gap >= LEAST_PROBE_GAP) {
        self->last_probe = now;
        progress(base); /* a peer is not quiet if we have not listened */
        ucx_peers_age(self, gap < MOST_PROBE_GAP ? gap : MOST_PROBE_GAP);
        ucx_peers_check_shortage(self);
        ucx_registrations_sweep(self);
        if (ucx_log_is_pending()) waker_run_errand(&self->waker);
    }
    if (self->in_need) progress(base);
}

static void cut(transport *base, int rank, const char *why) {
    ucx_peer *peer = ucx_peer_cut((ucx_link *)base, rank, why);
    double deadline = clock_now() + CUT_SECONDS;
    while (peer->state != UCX_PEER_LOST) {
        progress(base);
        if (peer->transfers > 0 && clock_now() > deadline) ucx_transfers_abandon(peer);
    }
}

static void progress_until_zero(ucx_link *self, const int *count) {
    double deadline = clock_now() + LEAVE_SECONDS;
    for (ucx_transfers_report(self); *count > 0 && clock_now() < deadline;) {
        ucx.ucp_worker_progress(self->node.worker);
        ucx_transfers_report(self);
    }
}

static void leave(ucx_link *self) {
    for (ucx_peer *peer = self->used; peer; peer = peer->next_used) {
        if (peer->state <= UCX_PEER_OPEN) ucx_peer_say_farewell(peer);
    }
    if (self->card.is_rdma) progress_until_zero(self, &self->notices);
    /* Or UCX would wait for room in the socket of a stopped peer, to announce the end. */
    ucx_sockets_find_watched(&self->sockets);
    ucx_sockets_stop_writing(&self->sockets);
    for (ucx_peer *peer = self->used; peer; peer = peer->next_used) ucx_peer_close(peer);
    /* Over TCP they have closed. More progress could bring a greeting that has no endpoint. */
    if (self->card.is_rdma) progress_until_zero(self, &self->closes);
    ucx_transfers_give_back(self);
}

static void destroy(transport *base) {
    ucx_link *self = (ucx_link *)base;
    /* A forked child has neither our thread nor UCX's, and shares the parent's event sets. */
    if (arena_is_inherited(self->arena)) return;
    self->is_closing = true;
    if (self->used) leave(self);
    waker_stop(&self->waker);
    ucx_registrations_sweep(self);
    ucx_sockets_set_watcher(&self->sockets, -1);
    ucx_node_close(&self->node);
    ucx_sockets_forget(&self->sockets);
    ucx_transfers_free(self);
    free(self->peers);
    free(self);
    ucx_log_flush(DDP_LOG_DEBUG);
}

static const link_functions functions = {.send = ucx_send,
                                         .expose = ucx_expose,
                                         .conceal = ucx_conceal,
                                         .pull = ucx_pull,
                                         .progress = progress,
                                         .arm = arm,
                                         .probe = probe,
                                         .cut = cut,
                                         .destroy = destroy};

static ddp_status write_address(ucx_link *self, const ucx_trial *trial) {
    double now = clock_now();
    bool is_rdma = self->node.is_rdma || trial->pretends_rdma;
    self->card = (ucx_card){
        .format = UCX_CARD_FORMAT,
        .token = (uint32_t)hash_bytes(arena_get_header(self->arena)->process, &now, sizeof now),
        .segment_bytes = ucx_segment_bytes(),
        .is_rdma = is_rdma,
        .has_one_path = !is_rdma && self->node.devices == 1};

    ucx_worker_facts facts = {.mask = UCX_QUERY_ADDRESS | UCX_QUERY_ADDRESS_FLAGS,
                              .address_flags = UCX_ADDRESS_NETWORK_ONLY};
    ucx_status status = ucx.ucp_worker_query(self->node.worker, &facts);
    if (status != UCX_OK) return ucx_fail(status, "tell its address");
    self->address_bytes = sizeof self->card + facts.address_bytes;
    bool fits = self->address_bytes <= sizeof self->address;
    if (fits) {
        memcpy(self->address, &self->card, sizeof self->card);
        memcpy(self->address + sizeof self->card, facts.address, facts.address_bytes);
    }
    ucx.ucp_worker_release_address(self->node.worker, facts.address);
    if (fits) return DDP_OK;
    return status_fail(DDP_ERROR_UNSUPPORTED,
                       "UCX's address has %zu bytes, which is too long. Name fewer devices in "
                       "UCX_NET_DEVICES.",
                       facts.address_bytes);
}

/* UCX complains of every peer that leaves, and on_lost says what matters. */
static void flush_log(void) { ucx_log_flush(DDP_LOG_DEBUG); }

static ddp_status listen_to_worker(ucx_link *self) {
    ucx_handler_params handler = {.mask = UCX_HANDLER_ID | UCX_HANDLER_FLAGS |
                                          UCX_HANDLER_CALLBACK | UCX_HANDLER_USER,
                                  .id = UCX_MESSAGE_ID,
                                  .flags = UCX_HANDLER_WHOLE_MESSAGES,
                                  .callback = ucx_on_message,
                                  .user = self};
    ucx_status status = ucx.ucp_worker_set_am_recv_handler(self->node.worker, &handler);
    int event_fd = -1;
    if (status == UCX_OK) status = ucx.ucp_worker_get_efd(self->node.worker, &event_fd);
    if (status != UCX_OK) return ucx_fail(status, "report messages");
    ucx_sockets_set_watcher(&self->sockets, event_fd);
    ucx_sockets_find_listeners(&self->sockets, self->node.port);
    ucx_sockets_find_watched(&self->sockets);
    return waker_start(&self->waker, event_fd, &arena_get_header(self->arena)->bell, flush_log);
}

static ddp_status create(const settings *config, const network_choice *network, arena *own,
                         const ucx_trial *trial, transport **created) {
    if (ucx_sockets_were_inherited()) {
        return status_fail(DDP_ERROR_FORKED,
                           "This process was forked while its parent used UCX, and cannot use UCX "
                           "itself. Fork before ddp_comm_create, or spawn a new program.");
    }
    ddp_status status = ucx_check_headroom();
    if (status == DDP_OK) status = ucx_load(config->ucx_library);
    if (status != DDP_OK) return status;
    ucx_link *self = calloc(1, sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot create the link between hosts");
    self->base = (transport){
        .functions = &functions, .packet_limit = UCX_PACKET_LIMIT, .pull_limit = PULL_LIMIT};
    self->arena = own;
    ucx_log_find_shortage(&self->shortages_seen);
    ucx_sockets_guard(&self->sockets);
    const char *rdma_folder = trial->rdma_folder ? trial->rdma_folder : RDMA_FOLDER;
    status = ucx_node_open(&self->node, network, config->ports, rdma_folder);
    if (status == DDP_OK) status = write_address(self, trial);
    if (status == DDP_OK) status = listen_to_worker(self);
    if (status != DDP_OK) {
        destroy(&self->base);
        return status;
    }
    ucx_log_flush(DDP_LOG_WARNING);
    log_write(DDP_LOG_DEBUG, "UCX %u.%u listens on %s, port %d, and uses %s.", ucx_version / 100,
              ucx_version % 100, network->interfaces, self->node.port,
              self->node.is_rdma ? "InfiniBand or RoCE" : "TCP");
    *created = &self->base;
    return DDP_OK;
}

ddp_status ucx_link_create_for_trial(const settings *config, const network_choice *network,
                                     arena *own, const ucx_trial *trial, transport **created) {
    /* UCX's thread inherits this mask, and no signal here meets the handlers that loading sets. */
    sigset_t blocked;
    sigset_t callers;
    sigfillset(&blocked);
    pthread_sigmask(SIG_SETMASK, &blocked, &callers);
    ddp_status status = create(config, network, own, trial, created);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return status;
}

ddp_status ucx_link_create(const settings *config, const network_choice *network, arena *own,
                           transport **created) {
    return ucx_link_create_for_trial(config, network, own, &(ucx_trial){0}, created);
}

const void *ucx_link_address(const transport *self, size_t *bytes) {
    *bytes = ((const ucx_link *)self)->address_bytes;
    return ((const ucx_link *)self)->address;
}

int ucx_link_port(const transport *self) { return ((const ucx_link *)self)->node.port; }

ddp_status ucx_link_set_job(transport *self, const job *joined) {
    ucx_link *link = (ucx_link *)self;
    ddp_status status = ucx_cards_check(joined, &link->card);
    if (status != DDP_OK) return status;
    link->peers = calloc((size_t)joined->size, sizeof *link->peers);
    if (!link->peers) return status_fail_errno(ENOMEM, "Cannot list the ranks of other hosts");
    link->job = joined;
    /* Whoever exposes memory does not say to whom. */
    link->can_pull = link->card.is_rdma;
    for (int rank = 0; rank < joined->size; rank++) {
        if (rank != joined->rank) link->can_pull &= ucx_card_of(&joined->members[rank]).is_rdma;
    }
    return DDP_OK;
}

bool ucx_is_installed(const settings *config) {
    char path[PATH_MAX];
    return ucx_find(config->ucx_library, UCX_LIBRARY_NAME, path);
}

bool ucx_has_rdma_port(void) { return ucx_finds_rdma_port(RDMA_FOLDER); }
