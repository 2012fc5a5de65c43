/* Exported collectives, sends and receives. */
#include "api/call.h"

ddp_status ddp_allreduce(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                         ddp_op op, const ddp_call_options *options, ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_ALLREDUCE,
                                  .in = in,
                                  .out = out,
                                  .count = count,
                                  .dtype = dtype,
                                  .op = op};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_broadcast(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                         int32_t root, const ddp_call_options *options, ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_BROADCAST,
                                  .in = in,
                                  .out = out,
                                  .count = count,
                                  .dtype = dtype,
                                  .root = root};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_allgather(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                         const ddp_call_options *options, ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_ALLGATHER,
                                  .in = in,
                                  .out = out,
                                  .count = count,
                                  .dtype = dtype};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_reduce(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                      ddp_op op, int32_t root, const ddp_call_options *options, ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_REDUCE,
                                  .in = in,
                                  .out = out,
                                  .count = count,
                                  .dtype = dtype,
                                  .op = op,
                                  .root = root};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_reduce_scatter(ddp_comm *comm, const void *in, void *out, size_t count,
                              ddp_dtype dtype, ddp_op op, const ddp_call_options *options,
                              ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_REDUCE_SCATTER,
                                  .in = in,
                                  .out = out,
                                  .count = count,
                                  .dtype = dtype,
                                  .op = op};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_gather(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                      int32_t root, const ddp_call_options *options, ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_GATHER,
                                  .in = in,
                                  .out = out,
                                  .count = count,
                                  .dtype = dtype,
                                  .root = root};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_scatter(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                       int32_t root, const ddp_call_options *options, ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_SCATTER,
                                  .in = in,
                                  .out = out,
                                  .count = count,
                                  .dtype = dtype,
                                  .root = root};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_alltoall(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                        const ddp_call_options *options, ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_ALLTOALL,
                                  .in = in,
                                  .out = out,
                                  .count = count,
                                  .dtype = dtype};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_barrier(ddp_comm *comm, const ddp_call_options *options, ddp_work **work) {
    const call_arguments given = {.function = __func__, .kind = COLLECTIVE_BARRIER};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_allgatherv(ddp_comm *comm, const void *in, void *out, const size_t *counts,
                          const size_t *offsets, ddp_dtype dtype, const ddp_call_options *options,
                          ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_ALLGATHER,
                                  .varied = &(block_lists){.out = {counts, offsets}},
                                  .in = in,
                                  .out = out,
                                  .dtype = dtype};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_reduce_scatterv(ddp_comm *comm, const void *in, const size_t *counts,
                               const size_t *offsets, void *out, ddp_dtype dtype, ddp_op op,
                               const ddp_call_options *options, ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_REDUCE_SCATTER,
                                  .varied = &(block_lists){.in = {counts, offsets}},
                                  .in = in,
                                  .out = out,
                                  .dtype = dtype,
                                  .op = op};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_gatherv(ddp_comm *comm, const void *in, size_t in_count, void *out,
                       const size_t *out_counts, const size_t *out_offsets, ddp_dtype dtype,
                       int32_t root, const ddp_call_options *options, ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_GATHER,
                                  .varied = &(block_lists){.out = {out_counts, out_offsets}},
                                  .in = in,
                                  .out = out,
                                  .count = in_count,
                                  .dtype = dtype,
                                  .root = root};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_scatterv(ddp_comm *comm, const void *in, const size_t *in_counts,
                        const size_t *in_offsets, void *out, size_t out_count, ddp_dtype dtype,
                        int32_t root, const ddp_call_options *options, ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_SCATTER,
                                  .varied = &(block_lists){.in = {in_counts, in_offsets}},
                                  .in = in,
                                  .out = out,
                                  .count = out_count,
                                  .dtype = dtype,
                                  .root = root};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_alltoallv(ddp_comm *comm, const void *in, const size_t *in_counts,
                         const size_t *in_offsets, void *out, const size_t *out_counts,
                         const size_t *out_offsets, ddp_dtype dtype,
                         const ddp_call_options *options, ddp_work **work) {
    const call_arguments given = {
        .function = __func__,
        .kind = COLLECTIVE_ALLTOALL,
        .varied = &(block_lists){.in = {in_counts, in_offsets}, .out = {out_counts, out_offsets}},
        .in = in,
        .out = out,
        .dtype = dtype};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_send(ddp_comm *comm, const void *in, size_t count, ddp_dtype dtype, int32_t to,
                    int32_t tag, const ddp_call_options *options, ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_SEND,
                                  .in = in,
                                  .count = count,
                                  .dtype = dtype,
                                  .peer = to,
                                  .tag = tag};
    return call_make(comm, &given, options, work);
}

ddp_status ddp_recv(ddp_comm *comm, void *out, size_t count, ddp_dtype dtype, int32_t from,
                    int32_t tag, ddp_message *message, const ddp_call_options *options,
                    ddp_work **work) {
    const call_arguments given = {.function = __func__,
                                  .kind = COLLECTIVE_RECEIVE,
                                  .out = out,
                                  .count = count,
                                  .dtype = dtype,
                                  .peer = from,
                                  .tag = tag,
                                  .message = message};
    return call_make(comm, &given, options, work);
}
