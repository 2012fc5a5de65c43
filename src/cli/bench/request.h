/* What `ddp bench` is asked to measure, and what it finds. */
#ifndef DDP_CLI_BENCH_REQUEST_H
#define DDP_CLI_BENCH_REQUEST_H

#include <stdbool.h>

#include "ddp_abi.h"

/* From ALLGATHER on, a buffer has a block for each rank. */
typedef enum {
    ALLREDUCE,
    REDUCE,
    BROADCAST,
    BARRIER,
    PINGPONG,
    ALLGATHER,
    REDUCE_SCATTER,
    GATHER,
    SCATTER,
    ALLTOALL
} collective_kind;
typedef enum { MEMORY_SHARED, MEMORY_PRIVATE, MEMORY_BUCKETS } memory_kind;
typedef enum { FORMAT_TABLE, FORMAT_CSV, FORMAT_JSON } format_kind;

typedef struct bench_request {
    collective_kind collective;
    bool with_counts; /* the form whose name ends in "v", with equal counts */
    const char *collective_name;
    memory_kind memory;
    const char *memory_name;
    ddp_dtype dtype;
    format_kind format;
    long calls; /* 0: as many as fit a fraction of a second */
} bench_request;

typedef struct bench_row {
    size_t bytes;
    long calls;
    /* Over the calls, each taken at its slowest rank. */
    double median_seconds;
    double least_seconds;
    double most_seconds;
    /* Per call, on the rank with the most traffic. */
    uint64_t bytes_read;
    uint64_t bytes_written;
    uint64_t network_bytes; /* per call, sent between hosts by all ranks together */
} bench_row;

#endif
