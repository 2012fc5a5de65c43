/* At commit: the workers start the servers that they run, connect to all, and deal out the slices.
 */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/hash.h"
#include "link/knock.h"
#include "train/server/roster.h"

static const char *token_for(const roster *all, const server_link *to) {
    const char *of_job = all->comm->context->token;
    return *of_job || !to->is_shared ? of_job : all->own_token;
}

/* Everything that has to be there before any rank dials. */
static ddp_status set_up(roster *all) {
    worker *self = all->self;
    ddp_status status = roster_list_servers(all);
    size_t count = (size_t)self->link_count;
    /* BytePS on one host may have no server, and still deals the stripes among its ranks. */
    if (status == DDP_OK) {
        status = partition_plan(&self->parts, self->set, all->weights, count ? self->link_count : 1,
                                !self->is_byteps);
    }
    if (status == DDP_OK)
        status =
            roster_allocate((void **)&self->found, (size_t)self->parts.count, sizeof *self->found);
    if (status == DDP_OK)
        status = roster_allocate((void **)&self->watched, count, sizeof *self->watched);
    if (status == DDP_OK) status = roster_allocate((void **)&all->news, count, sizeof *all->news);
    for (int32_t i = 0; status == DDP_OK && i < self->mate_count; i++) {
        const offer *theirs = &all->offers[self->mates[i].rank];
        status = mates_meet(self, i, theirs->data_offset, theirs->board_offset);
    }
    snprintf(all->own_token, sizeof all->own_token, "%016" PRIx64, all->offers->secret);
    for (const server_link *each = self->links; status == DDP_OK && each < self->links + count;
         each++) {
        if (each->is_shared && each->sponsor == all->comm->rank)
            status = server_create(&each->address, token_for(all, each), &self->own_server);
    }
    return status;
}

static ddp_status dial(roster *all, server_link *to, const server_address *at) {
    const team *ranks = &all->comm->team;
    const job_member *own = &ranks->job->members[ranks->job_ranks[ranks->rank]];
    greeting hello = {.version = WIRE_VERSION,
                      .job = SERVER_JOB,
                      .rank = ranks->rank,
                      .size = ranks->size,
                      .pid = own->pid,
                      /* One server may be listed under two addresses. */
                      .nonce = hash_number(all->offers->nonce, (uint64_t)link_index(to))};
    memcpy(hello.host, own->host, sizeof hello.host);
    return dial_server(to, at, token_for(all, to), &hello, &all->wait);
}

static bool is_behind_door(const roster *all, const server_link *to) {
    const int32_t *host_of = all->comm->team.hosts.host_of;
    return to->address.is_name && host_of[to->sponsor] != host_of[all->comm->rank];
}

static ip_address ip_of_sponsor(const roster *all, const server_link *to) {
    const team *ranks = &all->comm->team;
    return doorstep_of(&ranks->job->members[ranks->job_ranks[to->sponsor]]).ip;
}

/* Has a server with a name listen where the other hosts reach this rank. */
static ddp_status open_door(roster *all, server_link *to) {
    const door_request asked = {ip_of_sponsor(all, to), all->comm->context->settings.ports};
    if (ip_equal(asked.ip, (ip_address){{0}})) {
        return status_fail(DDP_ERROR_UNSUPPORTED,
                           "this host's servers need TCP to the other hosts, and UCX uses none. "
                           "Add tcp to UCX_TLS, or use only servers with a host:port.");
    }
    link_request(to, (frame){.kind = FRAME_DOOR, .bytes = sizeof asked}, &asked);
    ddp_status status = dial_await_answers(all->self, &all->wait);
    if (status != DDP_OK) stream_close(&to->link); /* which may still hold the request */
    all->news[1 + link_index(to)] = to->door;
    return status;
}

static ddp_status dial_directly(roster *all) {
    ddp_status status = DDP_OK;
    for (int32_t i = 0; status == DDP_OK && i < all->self->link_count; i++) {
        server_link *each = &all->self->links[i];
        if (is_behind_door(all, each)) continue;
        status = dial(all, each, &each->address);
        if (status == DDP_OK && each->address.is_name && each->sponsor == all->comm->rank &&
            all->comm->team.hosts.host_count > 1) {
            status = open_door(all, each);
        }
    }
    return status;
}

static ddp_status dial_through_doors(roster *all) {
    ddp_status status = DDP_OK;
    for (int32_t i = 0; status == DDP_OK && i < all->self->link_count; i++) {
        server_link *each = &all->self->links[i];
        if (!is_behind_door(all, each)) continue;
        const endpoint door = endpoint_make(ip_of_sponsor(all, each), all->news[1 + i]);
        char text[IP_TEXT_CAPACITY];
        endpoint_describe(&door, text);
        server_address at;
        server_address_parse(text, strlen(text), &at);
        status = dial(all, each, &at);
    }
    return status;
}

static ddp_status send_plan(worker *self, server_link *to) {
    const ddp_buckets *set = self->set;
    int32_t count = partition_count_at(&self->parts, link_index(to));
    const frame head = {.kind = FRAME_PLAN,
                        .index = self->source,
                        .bytes = sizeof(set_plan) + (size_t)count * sizeof(slice_plan)};
    parcel *body = parcel_create(&self->pool, head.bytes);
    if (!body) return status_fail_errno(ENOMEM, "Cannot tell a server its share");
    set_plan *plan = (set_plan *)body->data;
    *plan = (set_plan){.source_count = self->source_count,
                       .tensor_count = set->tensor_count,
                       .slice_count = count,
                       .staleness = set->options.staleness,
                       .holds_parameters = !self->is_byteps};
    slice_plan *slices = (slice_plan *)(plan + 1);
    for (int32_t i = 0; i < count; i++)
        slices[i] = self->parts.slices[partition_index_at(&self->parts, link_index(to), i)].plan;
    link_request_with_parcel(to, head, body);
    parcel_release(&body);
    stream_flush(&to->link);
    return DDP_OK;
}

static ddp_status enrol(roster *all) {
    worker *self = all->self;
    waiter_renew(&all->wait);
    ddp_status status = dial_through_doors(all);
    for (int32_t i = 0; status == DDP_OK && i < self->link_count; i++)
        status = send_plan(self, &self->links[i]);
    if (status == DDP_OK) status = dial_await_answers(self, &all->wait);
    return status == DDP_OK ? courier_start(self) : status;
}

ddp_status enrolment_connect(worker *self) {
    const context *shared = self->set->comm->context;
    roster all = {.self = self, .comm = self->set->comm};
    ddp_status status = roster_share_wishes(&all);
    if (status == DDP_OK) status = roster_agree_on_outcome(&all, set_up(&all));
    if (status == DDP_OK) {
        const ddp_comm_options asks = {.interrupted = shared->interrupted,
                                       .interrupted_user = shared->interrupted_user};
        all.wait = waiter_start(&asks, &shared->settings);
        status = roster_agree(&all, dial_directly(&all), all.news, (size_t)self->link_count);
    }
    if (status == DDP_OK) status = roster_agree_on_outcome(&all, enrol(&all));
    free(all.offers);
    free(all.lists);
    free(all.weights);
    free(all.news);
    return status;
}
