#include "bench/workload.h"

#include <stdlib.h>

#include "bench/pattern.h"
#include "messages.h"

enum { TENSOR_BYTES = 1 << 20, ROOT = 0 };

void require_ok(ddp_status status) {
    if (status != DDP_OK) give_up("%s", ddp_last_error());
}

static void create_buckets(workload *load) {
    ddp_dtype dtype = load->request->dtype;
    size_t most = TENSOR_BYTES / ddp_dtype_size(dtype);
    load->part_count = (int32_t)(load->count ? (load->count + most - 1) / most : 1);
    load->parts = allocate(load->part_count, sizeof *load->parts);
    require_ok(ddp_buckets_create(load->comm, NULL, &load->buckets));
    for (int32_t i = 0; i < load->part_count; i++) {
        size_t left = load->count - i * most;
        ddp_tensor tensor = {
            .struct_size = sizeof tensor, .count = left < most ? left : most, .dtype = dtype};
        require_ok(ddp_buckets_declare(load->buckets, &tensor, NULL));
    }
    require_ok(ddp_buckets_commit(load->buckets));
    for (int32_t i = 0; i < load->part_count; i++) {
        load->parts[i].struct_size = sizeof(ddp_region);
        require_ok(ddp_buckets_tensor(load->buckets, i, &load->parts[i]));
    }
}

static void create_buffer(workload *load, size_t bytes) {
    load->part_count = load->request->collective == ALLGATHER ? load->ranks : 1;
    load->parts = allocate(load->part_count, sizeof *load->parts);
    size_t total = bytes ? bytes * load->part_count : 1;
    void *buffer = NULL;
    if (load->request->memory == MEMORY_SHARED) {
        require_ok(ddp_mem_alloc(load->comm, total, NULL, &buffer));
    } else if (posix_memalign(&buffer, 4096, total) != 0) {
        give_up("there is not enough memory for %zu bytes. Give smaller --sizes.", total);
    }
    load->buffer = buffer;
    for (int32_t i = 0; i < load->part_count; i++) {
        load->parts[i] = (ddp_region){.data = load->buffer + i * bytes, .count = load->count};
    }
}

workload workload_create(const bench_request *request, ddp_comm *comm, size_t bytes) {
    workload load = {.request = request,
                     .comm = comm,
                     .rank = ddp_comm_rank(comm),
                     .ranks = ddp_comm_size(comm),
                     .count = bytes / ddp_dtype_size(request->dtype)};
    if (request->memory == MEMORY_BUCKETS) {
        create_buckets(&load);
    } else {
        create_buffer(&load, bytes);
    }
    return load;
}

void workload_fill(const workload *load, long call) {
    pattern input;
    pattern_make(&input, load->request->dtype, load->rank, 1, call);
    for (int32_t i = 0; i < load->part_count; i++) {
        pattern_fill(&input, load->parts[i].data, load->parts[i].count);
    }
}

/* The weights add up to the multiplier, a power of two, so the result is exactly the sum. */
static void run_step(const workload *load) {
    int total = 1;
    while (total < load->ranks) total *= 2;
    int weight = load->rank == 0 ? total - (load->ranks - 1) : 1;
    require_ok(ddp_buckets_begin(load->buckets, weight, total, 1));
    for (int32_t i = load->part_count; i-- > 0;) require_ok(ddp_buckets_ready(load->buckets, i));
    require_ok(ddp_buckets_finish(load->buckets, NULL));
}

void workload_run(const workload *load) {
    ddp_comm *comm = load->comm;
    ddp_dtype dtype = load->request->dtype;
    collective_kind collective = load->request->collective;
    void *data = load->buffer;
    if (load->buckets) {
        run_step(load);
    } else if (collective == ALLREDUCE) {
        require_ok(ddp_allreduce(comm, data, data, load->count, dtype, DDP_SUM, NULL, NULL));
    } else if (collective == BROADCAST) {
        require_ok(ddp_broadcast(comm, data, data, load->count, dtype, ROOT, NULL, NULL));
    } else if (collective == ALLGATHER) {
        const void *own = load->parts[load->rank].data;
        require_ok(ddp_allgather(comm, own, data, load->count, dtype, NULL, NULL));
    } else {
        require_ok(ddp_barrier(comm, NULL, NULL));
    }
}

bool workload_is_right(const workload *load, long call) {
    collective_kind collective = load->request->collective;
    for (int32_t i = 0; i < load->part_count; i++) {
        pattern expected;
        pattern_make(&expected, load->request->dtype, collective == ALLGATHER ? i : ROOT,
                     collective == ALLREDUCE ? load->ranks : 1, call);
        if (!pattern_matches(&expected, load->parts[i].data, load->parts[i].count)) return false;
    }
    return true;
}

void workload_destroy(workload *load) {
    require_ok(ddp_buckets_destroy(load->buckets));
    if (load->request->memory == MEMORY_SHARED) {
        require_ok(ddp_mem_free(load->buffer));
    } else {
        free(load->buffer);
    }
    free(load->parts);
}
