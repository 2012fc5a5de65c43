#ifndef DDP_CLI_BENCH_MEASURE_H
#define DDP_CLI_BENCH_MEASURE_H

#include "bench/request.h"

/* Collective. Gives up if the library fails or a result is wrong. */
bench_row measure(const bench_request *request, ddp_comm *comm, size_t bytes);

#endif
