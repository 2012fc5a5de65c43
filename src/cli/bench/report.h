/* Prints results on standard output as they come. */
#ifndef DDP_CLI_BENCH_REPORT_H
#define DDP_CLI_BENCH_REPORT_H

#include <stdbool.h>

#include "bench/request.h"

void report_begin(const bench_request *request, const ddp_comm *comm);
void report_row(const bench_request *request, int ranks, const bench_row *row, bool is_last);

#endif
