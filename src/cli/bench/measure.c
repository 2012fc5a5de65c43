#include "bench/measure.h"

#include <stdlib.h>

#include "bench/workload.h"
#include "messages.h"
#include "seconds.h"

enum { WARM_UP_CALLS = 2, FEWEST_CALLS = 5, MOST_CALLS = 2000 };
static const double seconds_per_size = 0.2;

static double time_call(const workload *load, long call) {
    workload_fill(load, call);
    require_ok(ddp_barrier(load->comm, NULL, NULL));
    double start = seconds_now();
    workload_run(load);
    return seconds_now() - start;
}

static void check_result(const workload *load, long call) {
    if (workload_is_right(load, call)) return;
    give_up("rank %d got a wrong result from %s of %zu %s values. This is a fault in libddp or in "
            "the machine.",
            load->rank, load->request->collective_name, load->count,
            ddp_dtype_name(load->request->dtype));
}

static void take_greatest(ddp_comm *comm, double *values, size_t count) {
    require_ok(ddp_allreduce(comm, values, values, count, DDP_FLOAT64, DDP_MAX, NULL, NULL));
}

/* Returns how many calls fit the time for one size. */
static long warm_up(const workload *load) {
    double seconds = 0;
    for (long call = 0; call < WARM_UP_CALLS; call++) {
        double start = seconds_now();
        time_call(load, call);
        seconds = seconds_now() - start;
        check_result(load, call);
    }
    take_greatest(load->comm, &seconds, 1);
    if (seconds * MOST_CALLS < seconds_per_size) return MOST_CALLS;
    long calls = (long)(seconds_per_size / seconds);
    return calls < FEWEST_CALLS ? FEWEST_CALLS : calls;
}

static void count_traffic(const workload *load, bench_row *row) {
    ddp_counters before = {.struct_size = sizeof before}, after = before;
    require_ok(ddp_comm_counters(load->comm, &before));
    workload_run(load);
    require_ok(ddp_comm_counters(load->comm, &after));
    uint64_t own[3] = {after.bytes_read - before.bytes_read,
                       after.bytes_written - before.bytes_written,
                       after.network_bytes_sent - before.network_bytes_sent};
    uint64_t (*all)[3] = allocate(load->ranks, sizeof own);
    require_ok(ddp_allgather(load->comm, own, all, 3, DDP_INT64, NULL, NULL));
    for (int rank = 0; rank < load->ranks; rank++) {
        row->network_bytes += all[rank][2];
        if (all[rank][0] + all[rank][1] <= row->bytes_read + row->bytes_written) continue;
        row->bytes_read = all[rank][0];
        row->bytes_written = all[rank][1];
    }
    free(all);
}

static int compare_seconds(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

bench_row measure(const bench_request *request, ddp_comm *comm, size_t bytes) {
    workload load = workload_create(request, comm, bytes);
    long fitting = warm_up(&load), calls = request->calls ? request->calls : fitting;
    double *seconds = allocate(calls, sizeof *seconds);
    for (long call = 0; call < calls; call++) seconds[call] = time_call(&load, call);
    check_result(&load, calls - 1);
    take_greatest(comm, seconds, calls);
    qsort(seconds, calls, sizeof *seconds, compare_seconds);
    bench_row row = {.bytes = bytes,
                     .calls = calls,
                     .median_seconds = (seconds[(calls - 1) / 2] + seconds[calls / 2]) / 2,
                     .least_seconds = seconds[0],
                     .most_seconds = seconds[calls - 1]};
    count_traffic(&load, &row);
    free(seconds);
    workload_destroy(&load);
    return row;
}
