#include "bench/report.h"

#include <inttypes.h>
#include <stdio.h>

#include "bench/workload.h"

/* What each rank must send or receive at the least, so that rank counts can be compared. */
static double bus_bytes(collective_kind collective, int ranks, size_t bytes) {
    if (collective == ALLREDUCE) return (double)bytes * 2 * (ranks - 1) / ranks;
    if (collective == PINGPONG) return (double)bytes * 2;
    if (collective >= ALLGATHER) return (double)bytes * (ranks - 1);
    return ranks > 1 ? (double)bytes : 0;
}

void report_begin(const bench_request *request, const ddp_comm *comm) {
    int ranks = ddp_comm_size(comm), hosts = count_hosts(comm);
    ddp_info info = {.struct_size = sizeof info};
    require_ok(ddp_get_info(&info));
    const char *dtype = ddp_dtype_name(request->dtype);
    if (request->format == FORMAT_TABLE) {
        printf("%s, %s, %d rank%s, %d host%s, memory: %s (libddp %s, %s kernels)\n",
               request->collective_name, dtype, ranks, ranks == 1 ? "" : "s", hosts,
               hosts == 1 ? "" : "s", request->memory_name, info.version, info.kernels);
        printf("%11s %6s %11s %11s %11s %9s %11s %13s %13s\n", "bytes", "calls", "median us",
               "min us", "max us", "bus GB/s", "bytes read", "bytes written", "network bytes");
    } else if (request->format == FORMAT_CSV) {
        puts("collective,dtype,memory,ranks,bytes,calls,median_us,min_us,max_us,bus_gb_per_s,"
             "bytes_read,bytes_written,network_bytes");
    } else {
        printf(
            "{\"version\": \"%s\", \"kernels\": \"%s\", \"collective\": \"%s\", "
            "\"dtype\": \"%s\", \"memory\": \"%s\", \"ranks\": %d, \"hosts\": %d, \"results\": [\n",
            info.version, info.kernels, request->collective_name, dtype, request->memory_name,
            ranks, hosts);
    }
}

void report_row(const bench_request *request, int ranks, const bench_row *row, bool is_last) {
    double median = row->median_seconds * 1e6, least = row->least_seconds * 1e6,
           most = row->most_seconds * 1e6;
    double bus = median > 0 ? bus_bytes(request->collective, ranks, row->bytes) / median / 1e3 : 0;
    if (request->format == FORMAT_TABLE) {
        printf("%11zu %6ld %11.2f %11.2f %11.2f %9.2f %11" PRIu64 " %13" PRIu64 " %13" PRIu64 "\n",
               row->bytes, row->calls, median, least, most, bus, row->bytes_read,
               row->bytes_written, row->network_bytes);
    } else if (request->format == FORMAT_CSV) {
        printf("%s,%s,%s,%d,%zu,%ld,%.3f,%.3f,%.3f,%.6g,%" PRIu64 ",%" PRIu64 ",%" PRIu64 "\n",
               request->collective_name, ddp_dtype_name(request->dtype), request->memory_name,
               ranks, row->bytes, row->calls, median, least, most, bus, row->bytes_read,
               row->bytes_written, row->network_bytes);
    } else {
        printf("  {\"bytes\": %zu, \"calls\": %ld, \"median_us\": %.3f, \"min_us\": %.3f, "
               "\"max_us\": %.3f, \"bus_gb_per_s\": %.6g, \"bytes_read\": %" PRIu64 ", "
               "\"bytes_written\": %" PRIu64 ", \"network_bytes\": %" PRIu64 "}%s\n",
               row->bytes, row->calls, median, least, most, bus, row->bytes_read,
               row->bytes_written, row->network_bytes, is_last ? "\n]}" : ",");
    }
    fflush(stdout);
}
