#include "train/server/roster.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/text.h"
#include "comm/comm.h"
#include "control/meeting.h"

#define LONGEST_LIST (256 * KIB)

static const char function[] = "ddp_buckets_commit";

typedef struct wishes {
    const char *list;
    int64_t shared_servers;
} wishes;

static ddp_status read_wishes(const ddp_buckets_options *options, wishes *own) {
    settings config;
    ddp_status status = settings_read(&config);
    if (status != DDP_OK) return status;
    *own = (wishes){options->servers ? options->servers : config.servers, config.shared_servers};
    if (options->shared_servers)
        own->shared_servers = options->shared_servers < 0 ? 0 : options->shared_servers;
    return DDP_OK;
}

/* Reads the entry at *rest, and moves on to the next. */
static bool take_entry(const char **rest, server_address *entry) {
    size_t length = strcspn(*rest, ",");
    bool is_sound =
        server_address_parse(*rest, length, entry) && (entry->is_name || entry->network.port != 0);
    *rest += length + ((*rest)[length] == ',');
    return is_sound;
}

ddp_status roster_check(const ddp_buckets *set) {
    wishes own;
    ddp_status status = read_wishes(&set->options, &own);
    if (status != DDP_OK) return status;
    const char *origin = set->options.servers ? "the option servers" : "LIBDDP_SERVERS";
    status = set->options.servers ? DDP_ERROR_ARGUMENT : DDP_ERROR_SETTING;
    if (strlen(own.list) >= LONGEST_LIST) {
        return status_fail(status, "%s: %s is longer than %zu bytes. Name fewer servers.", function,
                           origin, LONGEST_LIST - 1);
    }
    for (server_address entry; *own.list;) {
        if (take_entry(&own.list, &entry)) continue;
        return status_fail(status,
                           "%s: %s has \"%s\". Write each server as " SERVER_ADDRESS_FORMS
                           ", with commas between.",
                           function, origin, entry.text);
    }
    return DDP_OK;
}

/* ---- Exchanges ---- */

/* Another rank may have waited for a server for a whole timeout. */
static ddp_status exchange(const roster *all, signature agreed, const void *in, void *out) {
    submission asked = {.timeout = 2 * all->comm->timeout};
    collective_init(&asked.call, agreed, in, out);
    collective_set_purpose(&asked.call, "commit of bucket set %" PRIu64, all->self->set->id);
    return comm_run(all->self->set->comm, &asked, function, NULL);
}

static ddp_status gather(const roster *all, const void *own, void *out, size_t bytes) {
    return exchange(all, gather_of(bytes), own, out);
}

ddp_status roster_agree(const roster *all, ddp_status own, int32_t *news, size_t port_count) {
    const ddp_comm *comm = all->comm;
    if (own == DDP_ERROR_INTERRUPTED) return comm_fail_locally(all->self->set->comm, own, function);
    failure cause = {.status = own};
    if (own != DDP_OK) {
        failure_append(&cause, "%s on ", function);
        failure_append_rank(&cause, &comm->team, comm->rank);
        failure_append(&cause, ": %s", status_message());
    }
    news[0] = own == DDP_OK ? 0 : comm->size - comm->rank;
    const signature greatest = {
        .kind = COLLECTIVE_ALLREDUCE, .dtype = DDP_INT32, .op = DDP_MAX, .count = 1 + port_count};
    ddp_status status = exchange(all, greatest, news, news);
    if (status != DDP_OK || news[0] <= 0 || news[0] > comm->size) return status;
    const signature from_first = {.kind = COLLECTIVE_BROADCAST,
                                  .dtype = DDP_UINT8,
                                  .root = comm->size - news[0],
                                  .count = sizeof cause};
    failure told;
    status = exchange(all, from_first, &cause, &told);
    if (status != DDP_OK) return status;
    if (!failure_adopt(&cause, &told, &comm->team)) cause.status = DDP_ERROR_SYSTEM;
    return status_fail(cause.status, "%s", cause.message);
}

ddp_status roster_agree_on_outcome(const roster *all, ddp_status own) {
    int32_t word = 0;
    return roster_agree(all, own, &word, 0);
}

ddp_status roster_allocate(void **array, size_t count, size_t size) {
    *array = calloc(count + 1, size);
    return *array ? DDP_OK : status_fail_errno(ENOMEM, "Cannot list the servers");
}

ddp_status roster_share_wishes(roster *all) {
    const worker *self = all->self;
    size_t ranks = (size_t)all->comm->size;
    wishes wished = {0};
    ddp_status status = read_wishes(&self->set->options, &wished);
    if (status == DDP_OK) status = roster_allocate((void **)&all->offers, ranks, sizeof(offer));
    ddp_status agreed = roster_agree_on_outcome(all, status);
    if (agreed != DDP_OK || status != DDP_OK) return agreed != DDP_OK ? agreed : status;
    const offer own = {.nonce = meeting_fresh_number(),
                       .secret = meeting_fresh_number(),
                       .data_offset = self->set->memory->offset,
                       .board_offset = self->board_memory ? self->board_memory->offset : 0,
                       .shared_servers = wished.shared_servers,
                       .list_bytes = strlen(wished.list)};
    status = gather(all, &own, all->offers, sizeof own);
    if (status != DDP_OK) return status;
    for (size_t rank = 0; rank < ranks; rank++)
        all->list_bytes =
            size_max(all->list_bytes, size_min(all->offers[rank].list_bytes, LONGEST_LIST));
    all->list_bytes++;
    status = roster_agree_on_outcome(
        all, roster_allocate((void **)&all->lists, ranks * all->list_bytes, 1));
    if (status != DDP_OK || !all->lists) return status;
    char *place = all->lists + (size_t)all->comm->rank * all->list_bytes;
    text_copy(place, all->list_bytes, wished.list);
    return gather(all, place, all->lists, all->list_bytes);
}

/* ---- Who the servers are: the same on every rank ---- */

static ddp_status add_server(worker *self, const server_address *at, int32_t sponsor,
                             bool is_shared) {
    for (int32_t i = 0; !is_shared && i < self->link_count; i++) {
        if (strcmp(self->links[i].address.text, at->text) == 0) return DDP_OK;
    }
    server_link *grown = realloc(self->links, ((size_t)self->link_count + 1) * sizeof *grown);
    if (!grown) return status_fail_errno(ENOMEM, "Cannot list the servers");
    self->links = grown;
    grown[self->link_count++] = (server_link){.owner = self,
                                              .address = *at,
                                              .sponsor = sponsor,
                                              .is_shared = is_shared,
                                              .link.fd = -1,
                                              .awaited_rank = -1};
    self->has_shared_servers |= is_shared;
    return DDP_OK;
}

static ddp_status list_dedicated(roster *all) {
    ddp_status status = DDP_OK;
    for (int32_t rank = 0; rank < all->comm->size; rank++) {
        char *own = all->lists + (size_t)rank * all->list_bytes;
        own[all->list_bytes - 1] = '\0';
        if (rank > 0 && strcmp(own, own - all->list_bytes) == 0) continue;
        for (const char *rest = own; status == DDP_OK && *rest;) {
            server_address entry;
            if (take_entry(&rest, &entry)) status = add_server(all->self, &entry, rank, false);
        }
    }
    return status;
}

static ddp_status check_shared(const roster *all, int32_t dedicated) {
    int64_t wished = all->offers->shared_servers;
    const char *remedy = NULL;
    for (int32_t rank = 1; rank < all->comm->size; rank++) {
        if (all->offers[rank].shared_servers == wished) continue;
        return status_fail(DDP_ERROR_MISMATCH,
                           "rank %" PRId32 " and rank 0 differ in shared_servers or "
                           "LIBDDP_SHARED_SERVERS. Give all ranks the same.",
                           rank);
    }
    if (wished == 0 && dedicated == 0) {
        remedy = "there is no server: none is named, and no rank is to run one. Use `ddp run "
                 "--servers`, name some in LIBDDP_SERVERS, or leave";
    } else if (wished > all->comm->size) {
        remedy = "more ranks are to run a server than there are. Ask for fewer, or leave";
    }
    if (!remedy) return DDP_OK;
    return status_fail(DDP_ERROR_SETTING, "%s shared_servers and LIBDDP_SHARED_SERVERS unset.",
                       remedy);
}

/* With n hosts and k spares, the shares of the BytePS paper: 2(n - 1) for a spare, and n - k for a
 * host. Then every link carries the same. From k = n on, the spares do best alone. */
ddp_status roster_list_servers(roster *all) {
    worker *self = all->self;
    const topology *hosts = &all->comm->team.hosts;
    ddp_status status = list_dedicated(all);
    int32_t spares = self->link_count;
    if (status == DDP_OK) status = check_shared(all, spares);
    int64_t shared = all->offers->shared_servers;
    if (self->is_byteps) {
        bool hosts_sum = shared != 0 && hosts->host_count > 1 && hosts->host_count > spares;
        shared = hosts_sum ? hosts->host_count : 0;
    } else if (shared == SHARED_SERVERS_AUTO) {
        shared = spares > 0 ? 0 : all->comm->size;
    }
    for (int32_t i = 0; status == DDP_OK && i < shared; i++) {
        int32_t rank = self->is_byteps ? topology_rank_at(hosts, i, 0) : i;
        const server_address name = server_address_of_number(all->offers[rank].nonce);
        status = add_server(self, &name, rank, true);
    }
    size_t count = (size_t)self->link_count;
    if (status == DDP_OK) status = roster_allocate((void **)&all->weights, count, sizeof(int64_t));
    if (status != DDP_OK) return status;
    for (int32_t i = 0; i <= self->link_count; i++) {
        int32_t n = hosts->host_count;
        all->weights[i] = !self->is_byteps || !shared ? 1 : i < spares ? 2 * (n - 1) : n - spares;
    }
    return DDP_OK;
}
