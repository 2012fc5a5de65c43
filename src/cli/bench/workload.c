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
        require_ok(ddp_buckets_gradient(load->buckets, i, &load->parts[i]));
    }
}

static char *allocate_buffer(const workload *load, size_t bytes) {
    void *buffer = NULL;
    if (load->request->memory == MEMORY_SHARED) {
        require_ok(ddp_mem_alloc(load->comm, bytes ? bytes : 1, NULL, &buffer));
    } else if (posix_memalign(&buffer, 4096, bytes ? bytes : 1) != 0) {
        give_up("there is not enough memory for %zu bytes. Give smaller --sizes.", bytes);
    }
    return buffer;
}

static void free_buffer(const workload *load, char *buffer) {
    if (load->request->memory == MEMORY_SHARED) {
        require_ok(ddp_mem_free(buffer));
    } else {
        free(buffer);
    }
}

static void create_buffers(workload *load, size_t bytes) {
    collective_kind collective = load->request->collective;
    load->part_count = collective >= ALLGATHER ? load->ranks : collective == PINGPONG ? 2 : 1;
    load->parts = allocate(load->part_count, sizeof *load->parts);
    load->counts = allocate(load->part_count, sizeof *load->counts);
    load->buffer = allocate_buffer(load, bytes * load->part_count);
    if (collective == ALLTOALL) load->received = allocate_buffer(load, bytes * load->part_count);
    for (int32_t i = 0; i < load->part_count; i++) {
        load->parts[i] = (ddp_region){.data = load->buffer + i * bytes, .count = load->count};
        load->counts[i] = load->count;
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
        create_buffers(&load, bytes);
    }
    return load;
}

/* Blocks that are meant for different ranks differ. */
static long variant_of(const workload *load, int32_t part, long call) {
    collective_kind collective = load->request->collective;
    bool is_addressed =
        collective == REDUCE_SCATTER || collective == SCATTER || collective == ALLTOALL;
    return is_addressed ? call + part : call;
}

void workload_fill(const workload *load, long call) {
    for (int32_t i = 0; i < load->part_count; i++) {
        pattern input;
        pattern_make(&input, load->request->dtype, load->rank, 1, variant_of(load, i, call));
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

/* Block 0 goes from the first rank to the last, and block 1 comes back. */
static void run_pingpong(const workload *load) {
    int last = load->ranks - 1;
    if (load->rank != 0 && load->rank != last) return;
    int peer = last - load->rank;
    ddp_dtype dtype = load->request->dtype;
    for (int block = 0; block < 2; block++) {
        void *data = load->parts[block].data;
        require_ok(load->rank == block * last
                       ? ddp_send(load->comm, data, load->count, dtype, peer, 0, NULL, NULL)
                       : ddp_recv(load->comm, data, load->count, dtype, peer, 0, NULL, NULL, NULL));
    }
}

static ddp_status run_on_blocks(const workload *load) {
    ddp_comm *comm = load->comm;
    ddp_dtype dtype = load->request->dtype;
    void *all = load->buffer, *own = load->parts[load->rank].data;
    size_t count = load->count;
    const size_t *counts = load->request->with_counts ? load->counts : NULL;
    switch (load->request->collective) {
    case ALLGATHER:
        if (counts) return ddp_allgatherv(comm, own, all, counts, NULL, dtype, NULL, NULL);
        return ddp_allgather(comm, own, all, count, dtype, NULL, NULL);
    case REDUCE_SCATTER:
        if (counts)
            return ddp_reduce_scatterv(comm, all, counts, NULL, own, dtype, DDP_SUM, NULL, NULL);
        return ddp_reduce_scatter(comm, all, own, count, dtype, DDP_SUM, NULL, NULL);
    case GATHER:
        if (counts)
            return ddp_gatherv(comm, own, count, all, counts, NULL, dtype, ROOT, NULL, NULL);
        return ddp_gather(comm, own, all, count, dtype, ROOT, NULL, NULL);
    case SCATTER:
        if (counts)
            return ddp_scatterv(comm, all, counts, NULL, own, count, dtype, ROOT, NULL, NULL);
        return ddp_scatter(comm, all, own, count, dtype, ROOT, NULL, NULL);
    default:
        if (counts)
            return ddp_alltoallv(comm, all, counts, NULL, load->received, counts, NULL, dtype, NULL,
                                 NULL);
        return ddp_alltoall(comm, all, load->received, count, dtype, NULL, NULL);
    }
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
    } else if (collective == REDUCE) {
        require_ok(ddp_reduce(comm, data, data, load->count, dtype, DDP_SUM, ROOT, NULL, NULL));
    } else if (collective == BROADCAST) {
        require_ok(ddp_broadcast(comm, data, data, load->count, dtype, ROOT, NULL, NULL));
    } else if (collective == BARRIER) {
        require_ok(ddp_barrier(comm, NULL, NULL));
    } else if (collective == PINGPONG) {
        run_pingpong(load);
    } else {
        require_ok(run_on_blocks(load));
    }
}

enum { EVERY_RANK = -1 };

/* Whose input a part should hold afterwards. One that gets no result must keep this rank's. */
static int origin_of(const workload *load, int32_t part) {
    int rank = load->rank, last = load->ranks - 1;
    switch (load->request->collective) {
    case ALLREDUCE:
        return EVERY_RANK;
    case REDUCE:
        return rank == ROOT ? EVERY_RANK : rank;
    case PINGPONG:
        return rank == 0 || rank == last ? part * last : rank;
    case ALLGATHER:
    case ALLTOALL:
        return part;
    case REDUCE_SCATTER:
        return part == rank ? EVERY_RANK : rank;
    case GATHER:
        return rank == ROOT ? part : rank;
    case SCATTER:
        return part == rank ? ROOT : rank;
    default:
        return ROOT;
    }
}

bool workload_is_right(const workload *load, long call) {
    for (int32_t i = 0; i < load->part_count; i++) {
        int origin = origin_of(load, i);
        bool is_sum = origin == EVERY_RANK;
        pattern expected;
        pattern_make(&expected, load->request->dtype, is_sum ? 0 : origin, is_sum ? load->ranks : 1,
                     variant_of(load, load->received ? load->rank : i, call));
        const char *data = load->parts[i].data;
        if (load->received) data = load->received + (data - load->buffer);
        if (!pattern_matches(&expected, data, load->parts[i].count)) return false;
    }
    return true;
}

void workload_destroy(workload *load) {
    require_ok(ddp_buckets_destroy(load->buckets));
    free_buffer(load, load->buffer);
    free_buffer(load, load->received);
    free(load->counts);
    free(load->parts);
}

int count_hosts(const ddp_comm *comm) {
    int hosts = 0;
    for (int rank = 0; rank < ddp_comm_size(comm); rank++)
        hosts += ddp_comm_host(comm, rank) == hosts;
    return hosts;
}
