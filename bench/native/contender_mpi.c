/* Set-ups are chosen through the environment. bfloat16 travels as 16-bit words and is summed by a
 * vectorised operation of ours, except that the variant "own-bfloat16" times the library's. */
#include <limits.h>
#include <mpi.h>
#include <sched.h>
#include <string.h>

#include "bfloat16.h"
#include "contender.h"
#include "team.h"

static bool uses_own_bfloat16, is_closing;
static MPI_Op our_bfloat16_sum, sum;
static MPI_Datatype type;
static int sent[MOST_RANKS], got[MOST_RANKS], sent_at[MOST_RANKS], got_at[MOST_RANKS];

static void add_bfloat16(void *other, void *own, int *count, MPI_Datatype *words) {
    (void)words;
    bfloat16_add_into(own, other, (size_t)*count);
}

#ifdef YIELD_BY_HOOK
/* MPICH has no setting that makes a waiting rank yield, but it calls this as it polls. */
static int yield(MPIX_Async_thing hook) {
    (void)hook;
    sched_yield();
    return is_closing ? MPIX_ASYNC_DONE : MPIX_ASYNC_NOPROGRESS;
}
#endif

void contender_open(const char *variant) {
    uses_own_bfloat16 = strcmp(variant, "own-bfloat16") == 0;
    int rank = -1;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank != team.rank) team_fail("MPI and the launcher disagree on the rank");
    MPI_Op_create(add_bfloat16, true, &our_bfloat16_sum);
#ifdef YIELD_BY_HOOK
    if (team.is_crowded) MPIX_Async_start(yield, NULL, MPIX_STREAM_NULL);
#endif
}

static void list_blocks(const size_t *wide_counts, int *counts, int *offsets) {
    size_t offset = 0;
    for (int rank = 0; rank < team.ranks; rank++) {
        counts[rank] = (int)wide_counts[rank];
        offsets[rank] = (int)offset;
        offset += wide_counts[rank];
    }
}

const char *contender_prepare(collective_call *call) {
    if (*call->in_counts > INT_MAX / 2 / (call->kind <= REDUCE ? 1 : team.ranks))
        return "MPI's counts are 32-bit numbers";
    type = call->is_bfloat16 ? MPI_UINT16_T : MPI_FLOAT;
    sum = call->is_bfloat16 ? our_bfloat16_sum : MPI_SUM;
    if (uses_own_bfloat16) {
        if (!call->is_bfloat16 || !call->sums) return "this set-up is for sums of bfloat16";
#ifdef MPIX_BFLOAT16
        type = MPIX_BFLOAT16;
        sum = MPI_SUM;
#else
        return "it has no bfloat16";
#endif
    }
    list_blocks(call->in_counts, sent, sent_at);
    list_blocks(call->out_counts, got, got_at);
    call_allocate_private(call);
    return NULL;
}

static int run_collective(const collective_call *call) {
    MPI_Comm world = MPI_COMM_WORLD;
    char *in = call->in, *out = call->out;
    switch (call->kind) {
    case BARRIER:
        return MPI_Barrier(world);
    case ALLREDUCE:
        return MPI_Allreduce(MPI_IN_PLACE, out, *sent, type, sum, world);
    case BROADCAST:
        return MPI_Bcast(out, *got, type, ROOT, world);
    case REDUCE:
        return team.rank == ROOT ? MPI_Reduce(MPI_IN_PLACE, out, *sent, type, sum, ROOT, world)
                                 : MPI_Reduce(in, NULL, *sent, type, sum, ROOT, world);
    case ALLGATHER:
        return MPI_Allgather(in, *sent, type, out, *got, type, world);
    case REDUCE_SCATTER:
        return MPI_Reduce_scatter_block(in, out, *got, type, sum, world);
    case GATHER:
        return MPI_Gather(in, *sent, type, out, *got, type, ROOT, world);
    case SCATTER:
        return MPI_Scatter(in, *sent, type, out, *got, type, ROOT, world);
    case ALLTOALL:
        return MPI_Alltoall(in, *sent, type, out, *got, type, world);
    case ALLGATHERV:
        return MPI_Allgatherv(in, *sent, type, out, got, got_at, type, world);
    case REDUCE_SCATTERV:
        return MPI_Reduce_scatter(in, out, sent, type, sum, world);
    case GATHERV:
        return MPI_Gatherv(in, *sent, type, out, got, got_at, type, ROOT, world);
    case SCATTERV:
        return MPI_Scatterv(in, sent, sent_at, type, out, *got, type, ROOT, world);
    default:
        return MPI_Alltoallv(in, sent, sent_at, type, out, got, got_at, type, world);
    }
}

void contender_run(const collective_call *call) {
    if (run_collective(call) != MPI_SUCCESS) team_fail("the collective failed");
}

void contender_release(collective_call *call) { call_free_private(call); }

void contender_close(void) {
    is_closing = true;
    MPI_Op_free(&our_bfloat16_sum);
    MPI_Finalize();
}
