/* Set-ups are chosen through the environment. MPI's default error handler ends the job. */
#include <limits.h>
#include <mpi.h>
#include <stdlib.h>

#include "harness.h"

void contender_open(const char *variant, int rank) {
    (void)variant;
    int mpi_rank = -1;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &mpi_rank);
    if (mpi_rank != rank) harness_fail("MPI and the launcher disagree on the rank");
}

void contender_allocate(size_t count, buffer_parts *buffer) {
    if (count > INT_MAX) harness_fail("MPI cannot take that many values");
    harness_set_one_part(buffer, harness_allocate_private(count), count);
}

void contender_allreduce(const buffer_parts *buffer) {
    MPI_Allreduce(MPI_IN_PLACE, buffer->parts[0].data, (int)buffer->parts[0].count, MPI_FLOAT,
                  MPI_SUM, MPI_COMM_WORLD);
}

static int run_collective(const collective_call *call) {
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Datatype type = MPI_FLOAT;
    float *in = call->in, *out = call->out;
    const int sent[RANKS] = {(int)call->in_counts[0], (int)call->in_counts[1]};
    const int got[RANKS] = {(int)call->out_counts[0], (int)call->out_counts[1]};
    const int sent_at[RANKS] = {0, *sent}, got_at[RANKS] = {0, *got};
    switch (call->kind) {
    case BROADCAST:
        return MPI_Bcast(out, *got, type, 0, world);
    case ALLREDUCE:
        return MPI_Allreduce(in, out, *sent, type, MPI_SUM, world);
    case REDUCE:
        return MPI_Reduce(in, out, *sent, type, MPI_SUM, 0, world);
    case ALLGATHER:
        return MPI_Allgather(in, *sent, type, out, *got, type, world);
    case REDUCE_SCATTER:
        return MPI_Reduce_scatter_block(in, out, *got, type, MPI_SUM, world);
    case GATHER:
        return MPI_Gather(in, *sent, type, out, *got, type, 0, world);
    case SCATTER:
        return MPI_Scatter(in, *sent, type, out, *got, type, 0, world);
    case ALLTOALL:
        return MPI_Alltoall(in, *sent, type, out, *got, type, world);
    case ALLGATHERV:
        return MPI_Allgatherv(in, *sent, type, out, got, got_at, type, world);
    case REDUCE_SCATTERV:
        return MPI_Reduce_scatter(in, out, sent, type, MPI_SUM, world);
    case GATHERV:
        return MPI_Gatherv(in, *sent, type, out, got, got_at, type, 0, world);
    case SCATTERV:
        return MPI_Scatterv(in, sent, sent_at, type, out, *got, type, 0, world);
    default:
        return MPI_Alltoallv(in, sent, sent_at, type, out, got, got_at, type, world);
    }
}

void contender_collective(const collective_call *call) {
    if (run_collective(call) != MPI_SUCCESS) harness_fail("the collective failed");
}

void contender_free(const buffer_parts *buffer) { free(buffer->parts[0].data); }

void contender_close(void) { MPI_Finalize(); }
