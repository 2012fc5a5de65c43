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
    if (count > INT_MAX) harness_fail("MPI_Allreduce cannot take that many values");
    harness_set_one_part(buffer, harness_allocate_private(count), count);
}

void contender_allreduce(const buffer_parts *buffer) {
    MPI_Allreduce(MPI_IN_PLACE, buffer->parts[0].data, (int)buffer->parts[0].count, MPI_FLOAT,
                  MPI_SUM, MPI_COMM_WORLD);
}

void contender_free(const buffer_parts *buffer) { free(buffer->parts[0].data); }

void contender_close(void) { MPI_Finalize(); }
