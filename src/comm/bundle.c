#include "comm/bundle.h"

#include <errno.h>

#include "comm/comm.h"
#include "comm/group.h"
#include "comm/work.h"

/* Of a rank's larger buffer. Beyond these the two copies cost more than an operation of its own. */
#define MOST_MEMBER_BYTES (64 * KIB)
#define MOST_PACK_BYTES (512 * KIB)

/* A call that travels in a pack. */
typedef struct member {
    struct member *next;
    const char *in;
    char *out;
    size_t bytes; /* of a block */
} member;

/* One operation: a call as it is, or a pack if it has several members. */
typedef struct part {
    ddp_work work;
    member *first, *last; /* NULL if nothing can join it */
} part;

struct bundle {
    ddp_comm *comm;
    ddp_work *outcome;
    ddp_status status;
    size_t part_count, unfinished;
    member *members;
    /* Packs run one after another, so they share these. */
    char *packed_in, *packed_out;
    part parts[];
};

static size_t footprint(const collective *call, int size) {
    const collective_shape *shape = collective_shape_of(call);
    return call->bytes * (shape->deals || shape->collects ? (size_t)size : 1);
}

static bool is_packable(const collective *call, int size) {
    return !collective_is_message(call) && !collective_is_varied(call) &&
           footprint(call, size) <= MOST_MEMBER_BYTES;
}

ddp_status bundle_create_locked(ddp_comm *comm, const submission *calls, size_t count,
                                bundle **created) {
    size_t pack_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        if (is_packable(&calls[i].call, comm->size))
            pack_bytes += footprint(&calls[i].call, comm->size);
    }
    pack_bytes = size_round_up(size_min(pack_bytes, MOST_PACK_BYTES), CACHE_LINE);
    bundle *self =
        pool_take(&comm->context->pool,
                  sizeof *self + count * (sizeof(part) + sizeof(member)) + 2 * pack_bytes);
    if (!self) return status_fail_errno(ENOMEM, "Cannot submit a group");
    *self = (bundle){.comm = comm, .members = (member *)&self->parts[count]};
    self->packed_in = (char *)&self->members[count];
    self->packed_out = self->packed_in + pack_bytes;
    *created = self;
    return DDP_OK;
}

void bundle_drop_locked(bundle *self) { pool_give(&self->comm->context->pool, self); }

/* Each block of a pack has that block of every member. */
static void pack(ddp_work *work) {
    const bundle *self = work->owner;
    const collective *call = &work->submitted.call;
    if (!collective_sends(call, self->comm->rank)) return;
    char *at = self->packed_in;
    size_t blocks = collective_shape_of(call)->deals ? (size_t)self->comm->size : 1;
    for (size_t block = 0; block < blocks; block++) {
        for (const member *each = ((part *)work)->first; each;
             at += each->bytes, each = each->next) {
            if (each->bytes) memcpy(at, each->in + block * each->bytes, each->bytes);
        }
    }
}

static void unpack(ddp_work *work) {
    const bundle *self = work->owner;
    const collective *call = &work->submitted.call;
    if (!collective_receives(call, self->comm->rank)) return;
    const char *at = self->packed_out;
    size_t blocks = collective_shape_of(call)->collects ? (size_t)self->comm->size : 1;
    for (size_t block = 0; block < blocks; block++) {
        for (const member *each = ((part *)work)->first; each;
             at += each->bytes, each = each->next) {
            if (each->bytes) memcpy(each->out + block * each->bytes, at, each->bytes);
        }
    }
}

static void count_down(bundle *self) {
    if (--self->unfinished > 0) return;
    work_complete_locked(self->outcome, self->status, self->comm->failure.message);
    bundle_drop_locked(self);
}

static void end_part(ddp_work *work, ddp_status status) {
    bundle *self = work->owner;
    if (status != DDP_OK) self->status = status;
    count_down(self);
}

static part *find_pack_for(bundle *self, const collective *call) {
    const signature *ours = &call->signature;
    int size = self->comm->size;
    for (size_t i = self->part_count; i-- > 0;) {
        const collective *whole = &self->parts[i].work.submitted.call;
        const signature *theirs = &whole->signature;
        if (!self->parts[i].first || theirs->kind != ours->kind || theirs->dtype != ours->dtype ||
            theirs->op != ours->op || theirs->root != ours->root) {
            continue;
        }
        return footprint(whole, size) + footprint(call, size) <= MOST_PACK_BYTES ? &self->parts[i]
                                                                                 : NULL;
    }
    return NULL;
}

static void join_pack(bundle *self, part *joined, member *joining, const submission *asked) {
    submission *whole = &joined->work.submitted;
    joined->last = joined->last->next = joining;
    joined->work.on_start = pack;
    joined->work.on_success = unpack;
    whole->call.in = self->packed_in;
    whole->call.out = self->packed_out;
    whole->call.bytes += asked->call.bytes;
    whole->call.signature.count += asked->call.signature.count;
    if (asked->timeout > 0 && (whole->timeout == 0 || asked->timeout < whole->timeout))
        whole->timeout = asked->timeout;
}

static void add_call(bundle *self, const submission *asked, member *spare) {
    bool may_pack = is_packable(&asked->call, self->comm->size);
    *spare = (member){NULL, asked->call.in, asked->call.out, asked->call.bytes};
    part *found = may_pack ? find_pack_for(self, &asked->call) : NULL;
    if (found) {
        join_pack(self, found, spare, asked);
        return;
    }
    part *added = &self->parts[self->part_count++];
    added->first = added->last = may_pack ? spare : NULL;
    work_init(&added->work, self->comm);
    added->work.owner = self;
    added->work.on_end_locked = end_part;
    submission_copy(&added->work.submitted, asked);
}

void bundle_submit_locked(bundle *self, const submission *calls, size_t count, ddp_work *outcome) {
    uint32_t all = group_hash(calls, count);
    for (size_t i = 0; i < count; i++) add_call(self, &calls[i], &self->members[i]);
    self->outcome = outcome;
    self->unfinished = self->part_count + 1;
    for (size_t i = 0; i < self->part_count; i++) {
        collective *call = &self->parts[i].work.submitted.call;
        call->signature.flags |= SIGNATURE_GROUP;
        call->signature.parts_hash = all;
        comm_submit_locked(&self->parts[i].work);
    }
    count_down(self);
}
