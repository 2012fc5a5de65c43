/* Buffer contents whose sum over any number of ranks is known exactly, in every dtype. */
#ifndef DDP_CLI_BENCH_PATTERN_H
#define DDP_CLI_BENCH_PATTERN_H

#include <stdbool.h>

#include "ddp_abi.h"

/* A prime, so that data that lands a power of two away does not match. */
enum { PATTERN_PERIOD = 13, PATTERN_ELEMENTS = PATTERN_PERIOD * 64 };

typedef struct pattern {
    size_t element_size;
    unsigned char bytes[PATTERN_ELEMENTS * sizeof(double)];
} pattern;

/* The sum of the inputs of `ranks` ranks from `first_rank` on. Inputs differ between calls. */
void pattern_make(pattern *made, ddp_dtype dtype, int first_rank, int ranks, long call);

void pattern_fill(const pattern *source, void *data, size_t count);
bool pattern_matches(const pattern *expected, const void *data, size_t count);

#endif
