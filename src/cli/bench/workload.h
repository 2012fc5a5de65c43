/* One collective on buffers of one size. Every function gives up if the library fails. */
#ifndef DDP_CLI_BENCH_WORKLOAD_H
#define DDP_CLI_BENCH_WORKLOAD_H

#include <stdbool.h>

#include "bench/request.h"

typedef struct workload {
    const bench_request *request;
    ddp_comm *comm;
    int rank;
    int ranks;
    size_t count;
    char *buffer;
    char *received; /* alltoall's output; every other collective runs in place */
    size_t *counts;
    ddp_buckets *buckets;
    ddp_region *parts; /* the tensors of a bucket set, or the buffer's blocks */
    int32_t part_count;
} workload;

void require_ok(ddp_status status);
int count_hosts(const ddp_comm *comm);

workload workload_create(const bench_request *request, ddp_comm *comm, size_t bytes);
void workload_fill(const workload *load, long call);
void workload_run(const workload *load);
bool workload_is_right(const workload *load, long call);
void workload_destroy(workload *load);

#endif
