/* Exported collectives. */
#include "api/checks.h"
#include "base/dtype.h"
#include "comm/comm.h"

static ddp_status check_buffer(const void *buffer, size_t bytes, const char *function,
                               const char *argument) {
    if (buffer || bytes == 0) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT, "%s: %s is null, but count is not 0.", function,
                       argument);
}

/* `in` is apart from `out`, or exactly `in_place` bytes into it. */
static ddp_status check_buffers(const void *in, size_t in_bytes, const void *out, size_t out_bytes,
                                size_t in_place, const char *function) {
    ddp_status status = check_buffer(in, in_bytes, function, "in");
    if (status == DDP_OK) status = check_buffer(out, out_bytes, function, "out");
    if (status != DDP_OK) return status;
    uintptr_t from = (uintptr_t)in;
    uintptr_t to = (uintptr_t)out;
    if (in_bytes == 0 || from == to + in_place || from >= to + out_bytes || to >= from + in_bytes) {
        return DDP_OK;
    }
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: in and out overlap. Keep them apart, or let in start %zu bytes into "
                       "out to work in place.",
                       function, in_place);
}

static ddp_status read_options(const ddp_call_options *options, const char *function,
                               collective *call, double *timeout) {
    ddp_call_options chosen;
    ddp_status status = read_struct(&chosen, sizeof chosen, options, function, "options");
    if (status == DDP_OK) status = check_host_device(chosen.device_type, function);
    if (status == DDP_OK) status = check_timeout(chosen.timeout_seconds, function);
    if (status != DDP_OK) return status;
    if (chosen.stream) {
        return status_fail(DDP_ERROR_ARGUMENT, "%s: host memory has no stream. Leave it null.",
                           function);
    }
    collective_set_label(call, chosen.label);
    *timeout = chosen.timeout_seconds;
    return DDP_OK;
}

static ddp_status begin_call(const ddp_comm *comm, const char *function, ddp_work **work) {
    if (work) *work = NULL;
    return check_comm(comm, function);
}

/* Runs the call if its arguments passed, and otherwise keeps its place in the order. */
static ddp_status run_or_refuse(ddp_comm *comm, ddp_status checked, collective *call,
                                const ddp_call_options *options, const char *function,
                                ddp_work **work) {
    double timeout = 0;
    if (checked == DDP_OK && options) checked = read_options(options, function, call, &timeout);
    if (checked == DDP_OK) return comm_run(comm, call, timeout, function, work);
    comm_refuse(comm, status_message());
    return checked;
}

ddp_status ddp_allreduce(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                         ddp_op op, const ddp_call_options *options, ddp_work **work) {
    ddp_status status = begin_call(comm, __func__, work);
    if (status != DDP_OK) return status;
    size_t bytes = 0;
    status = check_elements(count, dtype, 1, __func__, &bytes);
    if (status == DDP_OK && !reduction_name(op)) {
        status =
            status_fail(DDP_ERROR_ARGUMENT,
                        "%s: op %d is unknown. Pass a constant such as DDP_SUM.", __func__, op);
    }
    if (status == DDP_OK) status = check_buffers(in, bytes, out, bytes, 0, __func__);
    const signature agreed = {
        .kind = COLLECTIVE_ALLREDUCE, .dtype = (uint8_t)dtype, .op = (uint8_t)op, .count = count};
    collective call;
    collective_init(&call, agreed, in, out);
    return run_or_refuse(comm, status, &call, options, __func__, work);
}

ddp_status ddp_broadcast(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                         int32_t root, const ddp_call_options *options, ddp_work **work) {
    ddp_status status = begin_call(comm, __func__, work);
    if (status != DDP_OK) return status;
    size_t bytes = 0;
    status = check_elements(count, dtype, 1, __func__, &bytes);
    if (status == DDP_OK && (root < 0 || root >= comm->size)) {
        status = status_fail(DDP_ERROR_ARGUMENT, "%s: root %d is not a rank from 0 to %d.",
                             __func__, root, comm->size - 1);
    }
    if (status == DDP_OK) {
        status = check_buffers(in, root == comm->rank ? bytes : 0, out, bytes, 0, __func__);
    }
    const signature agreed = {
        .kind = COLLECTIVE_BROADCAST, .dtype = (uint8_t)dtype, .root = root, .count = count};
    collective call;
    collective_init(&call, agreed, in, out);
    return run_or_refuse(comm, status, &call, options, __func__, work);
}

ddp_status ddp_allgather(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                         const ddp_call_options *options, ddp_work **work) {
    ddp_status status = begin_call(comm, __func__, work);
    if (status != DDP_OK) return status;
    size_t total = 0;
    status = check_elements(count, dtype, (size_t)comm->size, __func__, &total);
    if (status == DDP_OK) {
        size_t each = count * dtype_size(dtype);
        status = check_buffers(in, each, out, total, each * (size_t)comm->rank, __func__);
    }
    const signature agreed = {
        .kind = COLLECTIVE_ALLGATHER, .dtype = (uint8_t)dtype, .count = count};
    collective call;
    collective_init(&call, agreed, in, out);
    return run_or_refuse(comm, status, &call, options, __func__, work);
}

ddp_status ddp_barrier(ddp_comm *comm, const ddp_call_options *options, ddp_work **work) {
    ddp_status status = begin_call(comm, __func__, work);
    if (status != DDP_OK) return status;
    collective call;
    collective_init(&call, (signature){.kind = COLLECTIVE_BARRIER}, NULL, NULL);
    return run_or_refuse(comm, DDP_OK, &call, options, __func__, work);
}
