/* The members compute the new communicator's id, and meet on a channel of sends and receives, which
 * needs nothing else. There they learn where the ends of their lasting channel lie. */
#include "comm/derive.h"

#include <errno.h>
#include <stdlib.h>

#include "comm/comm.h"
#include "comm/queue.h"

static collective purpose_of(const char *what) {
    collective call = {.signature.flags = SIGNATURE_DERIVES};
    collective_set_purpose(&call, "%s of a communicator", what);
    return call;
}

static ddp_status meet(ddp_comm *comm, channel *lasting, channel_address own,
                       channel_address *by_rank, const char *function) {
    const collective purpose = purpose_of("creation");
    ddp_status status = comm_exchange(comm, &purpose, &own, by_rank, sizeof own, function);
    if (status == DDP_OK) status = comm->engine->functions->connect(lasting, by_rank);

    context_lock(comm->context);
    if (status != DDP_OK)
        comm_fail_here_locked(comm, status, "failed in %s: %s", function, status_message());
    comm->origin = NULL;
    queue_close_locked(&comm->order);
    comm->order = (queue){0};
    comm->counters = (ddp_counters){0};
    comm->times = (stopwatch){0};
    queue_open_locked(&comm->order, comm, comm->engine, lasting);
    context_unlock(comm->context);
    return status;
}

static ddp_status open_channels(ddp_comm *comm, channel **lasting, channel_address *address) {
    engine *p2p = comm->context->p2p_engine;
    channel *meeting = NULL;
    ddp_status status = p2p->functions->open(p2p, comm_name_part(comm, PART_MEETING, 0),
                                             &comm->team, &meeting, address);
    if (status != DDP_OK) return status;
    context_lock(comm->context);
    queue_open_locked(&comm->order, comm, p2p, meeting);
    context_unlock(comm->context);
    return comm->engine->functions->open(comm->engine, comm->id, &comm->team, lasting, address);
}

/* `*made` is set as soon as there is a communicator, which a failure then poisons. */
static ddp_status make(ddp_comm *origin, uint64_t id, const int32_t *ranks, int32_t size,
                       double timeout, const char *function, ddp_comm **made) {
    int32_t *job_ranks = calloc((size_t)size, sizeof *job_ranks);
    channel_address *addresses = calloc((size_t)size, sizeof *addresses);
    ddp_status status = DDP_OK;
    if (!job_ranks || !addresses) status = status_fail_errno(ENOMEM, "Cannot list the ranks");
    for (int32_t i = 0; status == DDP_OK && i < size; i++)
        job_ranks[i] = origin->team.job_ranks[ranks[i]];

    channel *lasting = NULL;
    channel_address own = 0;
    if (status == DDP_OK) status = comm_make(origin->context, id, job_ranks, size, made);
    if (status == DDP_OK) status = open_channels(*made, &lasting, &own);
    if (status == DDP_OK) {
        (*made)->origin = origin->has_shrunk ? NULL : origin;
        (*made)->timeout = timeout;
        status = meet(*made, lasting, own, addresses, function);
        (*made)->timeout = origin->timeout;
    } else {
        /* The other members wait for this rank, and watch the origin meanwhile. */
        comm_fail_locally(origin, status, function);
    }
    free(addresses);
    free(job_ranks);
    return status;
}

static ddp_status derive(ddp_comm *origin, uint64_t id, const int32_t *ranks, int32_t size,
                         const char *function, ddp_comm **derived) {
    ddp_comm *comm = NULL;
    ddp_status status = make(origin, id, ranks, size, origin->timeout, function, &comm);
    if (status == DDP_OK) {
        *derived = comm;
    } else if (comm) {
        comm_destroy(comm);
    }
    return status;
}

ddp_status derive_survivors(ddp_comm *failed, const int32_t *ranks, int32_t count, double timeout,
                            ddp_comm **made) {
    return make(failed, comm_name_part(failed, PART_SURVIVORS, 0), ranks, count, timeout,
                "ddp_comm_shrink", made);
}

typedef struct {
    int32_t colour, key, rank;
} wish;

static int compare_wishes(const void *first, const void *second) {
    const wish *one = first;
    const wish *other = second;
    if (one->key != other->key) return one->key < other->key ? -1 : 1;
    return one->rank < other->rank ? -1 : 1;
}

static int32_t list_members(wish *wishes, int32_t size, int32_t colour, int32_t *members) {
    int32_t count = 0;
    for (int32_t rank = 0; rank < size; rank++) {
        if (wishes[rank].colour == colour) wishes[count++] = (wish){colour, wishes[rank].key, rank};
    }
    qsort(wishes, (size_t)count, sizeof *wishes, compare_wishes);
    for (int32_t i = 0; i < count; i++) members[i] = wishes[i].rank;
    return count;
}

static ddp_status split_with(ddp_comm *origin, wish own, wish *wishes, int32_t *members,
                             ddp_comm **derived) {
    static const char function[] = "ddp_comm_split";
    const collective purpose = purpose_of("split");
    ddp_status status = comm_exchange(origin, &purpose, &own, wishes, sizeof own, function);
    if (status != DDP_OK) return status;
    context_lock(origin->context);
    uint64_t id =
        hash_number(comm_name_part(origin, PART_SPLIT, origin->splits++), (uint64_t)own.colour);
    context_unlock(origin->context);
    if (own.colour == DDP_NO_COLOUR) return DDP_OK;
    int32_t count = list_members(wishes, origin->size, own.colour, members);
    return derive(origin, id, members, count, function, derived);
}

ddp_status derive_split(ddp_comm *origin, int32_t colour, int32_t key, ddp_comm **derived) {
    wish *wishes = calloc((size_t)origin->size, sizeof *wishes);
    int32_t *members = calloc((size_t)origin->size, sizeof *members);
    ddp_status status = DDP_OK;
    if (wishes && members) {
        status = split_with(origin, (wish){colour, key, origin->rank}, wishes, members, derived);
    } else {
        status = status_fail_errno(ENOMEM, "Cannot list the ranks");
        comm_refuse(origin, status_message());
    }
    free(members);
    free(wishes);
    return status;
}

/* False if memory has run out. */
static bool count_use_locked(ddp_comm *origin, uint64_t list_hash, uint64_t *earlier_uses) {
    size_t index = 0;
    while (index < origin->subset_count && origin->subsets[index].list_hash != list_hash) index++;
    if (index == origin->subset_count) {
        subset_count *grown = realloc(origin->subsets, (index + 1) * sizeof *grown);
        if (!grown) return false;
        origin->subsets = grown;
        origin->subsets[origin->subset_count++] = (subset_count){list_hash, 0};
    }
    *earlier_uses = origin->subsets[index].uses++;
    return true;
}

ddp_status derive_subset(ddp_comm *origin, const int32_t *ranks, int32_t count,
                         ddp_comm **derived) {
    static const char function[] = "ddp_comm_subset";
    uint64_t list_hash = hash_bytes(HASH_START, ranks, (size_t)count * sizeof *ranks);
    uint64_t earlier_uses = 0;
    context_lock(origin->context);
    ddp_status status = comm_check_locked(origin, function);
    bool is_counted = status == DDP_OK && count_use_locked(origin, list_hash, &earlier_uses);
    context_unlock(origin->context);
    if (status != DDP_OK) return status;
    if (!is_counted)
        return comm_fail_locally(origin, status_fail_errno(ENOMEM, "Cannot list the ranks"),
                                 function);
    uint64_t id = hash_number(comm_name_part(origin, PART_SUBSET, list_hash), earlier_uses);
    return derive(origin, id, ranks, count, function, derived);
}
