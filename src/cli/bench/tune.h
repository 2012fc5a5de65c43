/* `ddp bench --tune`: measures the thresholds between algorithms. */
#ifndef DDP_CLI_BENCH_TUNE_H
#define DDP_CLI_BENCH_TUNE_H

#include "bench/request.h"

/* On every rank. Rank 0 prints what was measured, and writes the settings to the file. */
void tune(const bench_request *request, const char *path);

#endif
