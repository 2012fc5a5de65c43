/* Exported functions that show what a rank has done. */
#include "api/checks.h"
#include "comm/history.h"
#include "comm/timeline.h"

ddp_status ddp_comm_counters(ddp_comm *comm, ddp_counters *counters) {
    ddp_status status = check_comm(comm, __func__);
    if (status != DDP_OK) return status;
    context_lock(comm->context);
    ddp_counters ours = comm->counters;
    history_read_times_locked(comm, &ours);
    pace slowest = comm->order.engine->find_slowest(comm->order.channel);
    ours.running = comm->times.running;
    context_unlock(comm->context);
    ours.slowest_rank = (int32_t)slowest.rank;
    if (slowest.rank != comm->rank && ours.seconds_waiting > slowest.waited)
        ours.seconds_for_slowest = ours.seconds_waiting - slowest.waited;
    network_traffic network = post_traffic(comm->context->office);
    ours.network_bytes_sent = network.sent + comm->context->bytes_to_servers;
    ours.network_bytes_received = network.received + comm->context->bytes_from_servers;
    return write_struct(counters, &ours, sizeof ours, __func__, "counters");
}

ddp_status ddp_comm_history(ddp_comm *comm, ddp_operation *operations, size_t capacity,
                            size_t *count) {
    ddp_status status = check_comm(comm, __func__);
    if (status == DDP_OK) status = check_not_null(count, __func__, "count");
    if (status == DDP_OK && capacity > 0)
        status = check_not_null(operations, __func__, "operations");
    if (status == DDP_OK && capacity > 0)
        status = check_struct_size(operations, __func__, "operations");
    if (status != DDP_OK) return status;
    history *kept = &comm->context->history;
    context_lock(comm->context);
    history_calibrate_locked(kept);
    size_t available = history_count_locked(kept);
    size_t given = size_min(available, capacity);
    for (size_t i = 0; i < given; i++) {
        const ddp_operation ours = history_get_locked(kept, given - 1 - i);
        char *theirs = (char *)operations + i * operations->struct_size;
        memmove(theirs, operations, sizeof operations->struct_size);
        write_struct(theirs, &ours, sizeof ours, __func__, "operations");
    }
    context_unlock(comm->context);
    *count = capacity > 0 ? given : available;
    return DDP_OK;
}

ddp_status ddp_comm_write_timeline(ddp_comm *comm, const char *path) {
    ddp_status status = check_comm(comm, __func__);
    if (status == DDP_OK) status = check_not_null(path, __func__, "path");
    return status == DDP_OK ? timeline_write(comm->context, path) : status;
}
