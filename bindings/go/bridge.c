#include "bridge.h"

/* Exported by callbacks.go. */
int32_t ddpGoInterrupted(uintptr_t waiter);
ddp_status ddpGoStoreSet(uintptr_t store, char *key, char *value, size_t bytes);
ddp_status ddpGoStoreGet(uintptr_t store, char *key, char *value, size_t capacity, size_t *bytes);
void ddpGoBucket(uintptr_t owner, int32_t bucket);
ddp_status ddpGoReduce(uintptr_t owner, ddp_region *bucket);
void ddpGoComplete(uintptr_t owner, ddp_status status);
void ddpGoLog(ddp_log_level level, char *message);

static _Thread_local uintptr_t current_waiter;

static void *as_pointer(uintptr_t value) { return (void *)value; }

uintptr_t bridge_swap_waiter(uintptr_t waiter) {
    uintptr_t before = current_waiter;
    current_waiter = waiter;
    return before;
}

static int32_t is_interrupted(void *user) {
    (void)user;
    return current_waiter ? ddpGoInterrupted(current_waiter) : 0;
}

static ddp_status submit_varied(const bridge_call *call, ddp_comm *comm, const char *in, char *out,
                                const size_t *blocks, const ddp_call_options *options,
                                ddp_work **work) {
    size_t size = (size_t)ddp_comm_size(comm);
    const size_t *in_counts = blocks;
    const size_t *in_offsets = blocks + size;
    const size_t *out_counts = blocks + 2 * size;
    const size_t *out_offsets = blocks + 3 * size;
    switch (call->kind) {
    case BRIDGE_ALLGATHERV:
        return ddp_allgatherv(comm, in, out, out_counts, out_offsets, call->dtype, options, work);
    case BRIDGE_REDUCE_SCATTERV:
        return ddp_reduce_scatterv(comm, in, in_counts, in_offsets, out, call->dtype, call->op,
                                   options, work);
    case BRIDGE_GATHERV:
        return ddp_gatherv(comm, in, call->in_count, out, out_counts, out_offsets, call->dtype,
                           call->peer, options, work);
    case BRIDGE_SCATTERV:
        return ddp_scatterv(comm, in, in_counts, in_offsets, out, call->out_count, call->dtype,
                            call->peer, options, work);
    default:
        return ddp_alltoallv(comm, in, in_counts, in_offsets, out, out_counts, out_offsets,
                             call->dtype, options, work);
    }
}

static ddp_status submit_equal(const bridge_call *call, ddp_comm *comm, const char *in, char *out,
                               ddp_message *message, const ddp_call_options *options,
                               ddp_work **work) {
    size_t in_count = call->in_count;
    size_t out_count = call->out_count;
    ddp_dtype dtype = call->dtype;
    switch (call->kind) {
    case BRIDGE_ALLREDUCE:
        return ddp_allreduce(comm, in, out, in_count, dtype, call->op, options, work);
    case BRIDGE_BROADCAST:
        return ddp_broadcast(comm, in, out, in_count, dtype, call->peer, options, work);
    case BRIDGE_ALLGATHER:
        return ddp_allgather(comm, in, out, in_count, dtype, options, work);
    case BRIDGE_REDUCE:
        return ddp_reduce(comm, in, out, in_count, dtype, call->op, call->peer, options, work);
    case BRIDGE_REDUCE_SCATTER:
        return ddp_reduce_scatter(comm, in, out, out_count, dtype, call->op, options, work);
    case BRIDGE_GATHER:
        return ddp_gather(comm, in, out, in_count, dtype, call->peer, options, work);
    case BRIDGE_SCATTER:
        return ddp_scatter(comm, in, out, out_count, dtype, call->peer, options, work);
    case BRIDGE_ALLTOALL:
        return ddp_alltoall(comm, in, out, in_count / (size_t)ddp_comm_size(comm), dtype, options,
                            work);
    case BRIDGE_SEND:
        return ddp_send(comm, in, in_count, dtype, call->peer, call->tag, options, work);
    case BRIDGE_RECV:
        return ddp_recv(comm, out, out_count, dtype, call->peer, call->tag, message, options, work);
    default:
        return ddp_barrier(comm, options, work);
    }
}

ddp_status bridge_submit(bridge_call call, uintptr_t waiter, ddp_comm *comm, const char *in,
                         char *out, const size_t *blocks, const char *label, ddp_message *message,
                         ddp_group *group, ddp_work **work) {
    const ddp_call_options chosen = {.struct_size = sizeof chosen,
                                     .device_type = call.device_type,
                                     .device_index = call.device_index,
                                     .stream = as_pointer(call.stream),
                                     .timeout_seconds = call.timeout_seconds,
                                     .label = label,
                                     .group = group};
    bool is_plain = !call.device_type && call.timeout_seconds == 0 && !label && !group;
    const ddp_call_options *options = is_plain ? NULL : &chosen;
    uintptr_t before = current_waiter;
    if (waiter) current_waiter = waiter;
    ddp_status status = blocks ? submit_varied(&call, comm, in, out, blocks, options, work)
                               : submit_equal(&call, comm, in, out, message, options, work);
    current_waiter = before;
    return status;
}

static ddp_status store_set(void *user, const char *key, const void *value, size_t bytes) {
    return ddpGoStoreSet((uintptr_t)user, (char *)key, (char *)value, bytes);
}

static ddp_status store_get(void *user, const char *key, void *value, size_t capacity,
                            size_t *bytes) {
    return ddpGoStoreGet((uintptr_t)user, (char *)key, value, capacity, bytes);
}

ddp_status bridge_comm_create(ddp_comm_options options, uintptr_t store, ddp_comm **comm) {
    const ddp_store functions = {.struct_size = sizeof functions,
                                 .user = as_pointer(store),
                                 .set = store_set,
                                 .get = store_get};
    options.store = store ? &functions : NULL;
    options.interrupted = is_interrupted;
    return ddp_comm_create(&options, comm);
}

static void on_bucket(void *user, int32_t bucket) { ddpGoBucket((uintptr_t)user, bucket); }

static ddp_status reduce(void *user, const ddp_region *bucket) {
    return ddpGoReduce((uintptr_t)user, (ddp_region *)bucket);
}

ddp_status bridge_buckets_create(ddp_comm *comm, ddp_buckets_options options, uintptr_t owner,
                                 bool has_hook, bool has_reduce, ddp_buckets **buckets) {
    options.on_bucket = has_hook ? on_bucket : NULL;
    options.reduce = has_reduce ? reduce : NULL;
    options.on_bucket_user = options.reduce_user = as_pointer(owner);
    return ddp_buckets_create(comm, &options, buckets);
}

static void on_complete(void *user, ddp_status status) { ddpGoComplete((uintptr_t)user, status); }

ddp_status bridge_work_on_complete(ddp_work *work, uintptr_t work_owner) {
    return ddp_work_on_complete(work, on_complete, as_pointer(work_owner));
}

static void on_log(void *user, ddp_log_level level, const char *message) {
    (void)user;
    ddpGoLog(level, (char *)message);
}

void bridge_set_log(bool is_on) { ddp_set_log_callback(is_on ? on_log : NULL, NULL); }

ddp_status bridge_work_wait_on_stream(ddp_work *work, uintptr_t stream) {
    return ddp_work_wait_on_stream(work, as_pointer(stream));
}

ddp_status bridge_buckets_set_stream(ddp_buckets *buckets, uintptr_t stream) {
    return ddp_buckets_set_stream(buckets, as_pointer(stream));
}

ddp_status bridge_buckets_watch(ddp_buckets *buckets, int32_t index, const char *parameter,
                                size_t bytes) {
    return ddp_buckets_watch(buckets, index, parameter, bytes);
}

void bridge_set_stream(ddp_call_options *options, uintptr_t stream) {
    options->stream = as_pointer(stream);
}
