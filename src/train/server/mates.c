/* BytePS inside a host. Its ranks take turns to carry a stripe: the carrier sums it from all their
 * buckets into its own, where the servers' answer lands too, and the others fetch it from there.
 * No rank writes to another's memory. */
#include <errno.h>
#include <stdlib.h>

#include "train/server/worker.h"

ddp_status mates_prepare(worker *self) {
    const ddp_comm *comm = self->set->comm;
    const topology *sources = self->is_byteps ? &comm->team.hosts : &comm->team.flat;
    self->source = sources->host_of[comm->rank];
    self->source_count = sources->host_count;
    self->mate_count = topology_host_size(sources, self->source);
    self->place = topology_place_of(sources, comm->rank);
    self->mates = calloc((size_t)self->mate_count, sizeof *self->mates);
    self->terms = (const void **)calloc((size_t)self->mate_count, sizeof *self->terms);
    self->multipliers = calloc((size_t)self->mate_count, sizeof *self->multipliers);
    if (!self->mates || !self->terms || !self->multipliers)
        return status_fail_errno(ENOMEM, "Cannot prepare for the servers");
    for (int32_t i = 0; i < self->mate_count; i++)
        self->mates[i].rank = topology_rank_at(sources, self->source, i);
    self->mates[self->place].data = self->set->data;
    if (self->mate_count == 1) return DDP_OK;
    ddp_status status = arena_allocate(comm->context->arena, sizeof(board), &self->board_memory);
    if (status == DDP_OK) self->mates[self->place].board = (board *)self->board_memory->data;
    return status;
}

static int job_rank_of(const worker *self, const mate *other) {
    return self->set->comm->team.job_ranks[other->rank];
}

ddp_status mates_meet(worker *self, int32_t place, uint64_t data_offset, uint64_t board_offset) {
    if (place == self->place) return DDP_OK;
    neighbours *host = self->set->comm->context->neighbours;
    mate *other = &self->mates[place];
    char *found = NULL;
    int rank = job_rank_of(self, other);
    ddp_status status = neighbours_resolve(host, rank, board_offset, sizeof(board), &found);
    other->board = (board *)found;
    if (status != DDP_OK) return status;
    return neighbours_resolve(host, rank, data_offset, self->set->memory->bytes, &other->data);
}

double mates_add_up(worker *self, const slice *carried, reduce_stats *stats) {
    const double *by_rank = step_multipliers(self->set, carried->plan.dtype);
    if (self->mate_count == 1 && !stats) return by_rank[self->mates->rank];
    int used = 0;
    for (const mate *each = self->mates; each < self->mates + self->mate_count; each++) {
        if (by_rank[each->rank] == 0) continue;
        self->terms[used] = each->data + carried->offset;
        self->multipliers[used++] = by_rank[each->rank];
    }
    if (used == 0) return 0;
    void *const target = self->set->data + carried->offset;
    reduce_stats unwanted = {0};
    kernels_reduce(self->set->kernels, &(reduce_task){.dtype = carried->plan.dtype,
                                                      .op = DDP_SUM,
                                                      .count = slice_count_of(&carried->plan),
                                                      .source_count = used,
                                                      .target_count = 1,
                                                      .sources = self->terms,
                                                      .targets = &target,
                                                      .multipliers = self->multipliers,
                                                      .stats = stats ? stats : &unwanted});
    return 1;
}

static void announce(const worker *self, _Atomic uint64_t *counter, uint64_t count) {
    if (atomic_exchange(counter, count) == count) return;
    const neighbours *host = self->set->comm->context->neighbours;
    for (int32_t i = 0; i < self->mate_count; i++) {
        if (i != self->place)
            doorbell_ring(neighbours_bell(host, job_rank_of(self, &self->mates[i])));
    }
}

/* The first mate that has not come as far with the next bucket as this rank has, or NULL. */
static const mate *find_behind(const worker *self) {
    uint64_t count = self->done_count + 1;
    bool has_copied = self->mates[self->place].board->copied == count;
    for (const mate *each = self->mates; each < self->mates + self->mate_count; each++) {
        if ((has_copied ? each->board->copied : each->board->landed) < count) return each;
    }
    return NULL;
}

static const mate *find_leaver(const worker *self) {
    for (const mate *each = self->mates; each < self->mates + self->mate_count; each++) {
        if (each->board->has_left) return each;
    }
    return NULL;
}

static void fetch(const worker *self, const bucket *whole, traffic *moved) {
    const int32_t *first = &self->parts.first_of_bucket[bucket_index(whole)];
    for (const slice *each = self->parts.slices + first[0]; each < self->parts.slices + first[1];
         each++) {
        int32_t carrier = slice_carrier(each, self->mate_count);
        if (carrier == self->place) continue;
        memcpy(self->set->data + each->offset, self->mates[carrier].data + each->offset,
               each->plan.bytes);
        moved->bytes_read += each->plan.bytes;
        moved->bytes_written += each->plan.bytes;
    }
}

engine_step mates_share(worker *self, const bucket *whole, traffic *moved) {
    if (self->mate_count == 1) return STEP_DONE;
    board *own = self->mates[self->place].board;
    uint64_t count = self->done_count + 1;
    announce(self, &own->landed, count);
    if (find_behind(self)) return STEP_BLOCKED;
    /* What was read from a mate that has left may have been anything. */
    if (own->copied == count) return find_leaver(self) ? STEP_BLOCKED : STEP_DONE;
    fetch(self, whole, moved);
    announce(self, &own->copied, count);
    return STEP_MOVED;
}

int32_t mates_find_awaited(const worker *self, bool *is_gone) {
    *is_gone = false;
    if (self->mate_count == 1 || self->landed_count <= self->done_count) return -1;
    const mate *late = find_leaver(self);
    if (!late) late = find_behind(self);
    if (!late || late == &self->mates[self->place]) return -1;
    *is_gone = late->board->has_left ||
               neighbours_has_exited(self->set->comm->context->neighbours, job_rank_of(self, late));
    return late->rank;
}

void mates_leave(worker *self) {
    if (self->board_memory) self->mates[self->place].board->has_left = true;
}
