/* Exported functions of communicators and their memory. */
#include "comm/comm.h"

#include "api/checks.h"
#include "comm/device/attachment.h"
#include "comm/device/calls.h"
#include "comm/device/memory.h"

ddp_status ddp_comm_create(const ddp_comm_options *options, ddp_comm **comm) {
    ddp_status status = check_not_null((const void *)comm, __func__, "comm");
    if (status != DDP_OK) return status;
    *comm = NULL;
    ddp_comm_options chosen;
    ddp_store store;
    status = read_struct(&chosen, sizeof chosen, options, __func__, "options");
    if (status == DDP_OK) status = check_timeout(chosen.timeout_seconds, __func__);
    if (status == DDP_OK)
        status = read_struct(&store, sizeof store, chosen.store, __func__, "store");
    if (status == DDP_OK)
        status = check_known_bits(chosen.set, DDP_COMM_SET_RANK, __func__, "options->set");
    if (status != DDP_OK) return status;
    if (chosen.store) chosen.store = &store;
    return comm_create(&chosen, comm);
}

ddp_status ddp_comm_destroy(ddp_comm *comm) {
    if (!comm) return DDP_OK;
    ddp_status status = check_comm(comm, __func__);
    if (status == DDP_OK) comm_destroy(comm);
    return status;
}

ddp_status ddp_comm_attach_device(ddp_comm *comm, ddp_device_type device_type,
                                  int32_t device_index) {
    ddp_status status = check_comm(comm, __func__);
    if (status != DDP_OK) return status;
    if (device_type == DDP_DEVICE_CUDA) return attachment_establish(comm, device_index, __func__);
    status = check_known_device(device_type, __func__);
    if (status == DDP_OK) {
        status = status_fail(DDP_ERROR_ARGUMENT,
                             "%s: the host needs no attaching. Pass DDP_DEVICE_CUDA.", __func__);
    }
    comm_refuse(comm, status_message());
    return status;
}

const char *ddp_comm_device_transport(const ddp_comm *comm) {
    const char *name = comm && comm->device ? comm->device->transport : NULL;
    return name ? name : "";
}

ddp_status ddp_comm_synchronize(ddp_comm *comm) {
    ddp_status status = check_comm(comm, __func__);
    return status == DDP_OK ? device_synchronize(comm, __func__) : status;
}

int32_t ddp_comm_rank(const ddp_comm *comm) { return comm ? comm->rank : -1; }
int32_t ddp_comm_size(const ddp_comm *comm) { return comm ? comm->size : -1; }

int32_t ddp_comm_host(const ddp_comm *comm, int32_t rank) {
    return comm && rank >= 0 && rank < comm->size ? comm->team.hosts.host_of[rank] : -1;
}

int32_t ddp_comm_job_rank(const ddp_comm *comm, int32_t rank) {
    return comm && rank >= 0 && rank < comm->size ? comm->team.job_ranks[rank] : -1;
}

ddp_status ddp_comm_refuse(ddp_comm *comm, const char *reason) {
    ddp_status status = check_comm(comm, __func__);
    if (status == DDP_OK) comm_refuse(comm, reason ? reason : "no reason was given");
    return status;
}

ddp_status ddp_comm_failure(ddp_comm *comm, ddp_failure *report) {
    ddp_status status = check_comm(comm, __func__);
    if (status != DDP_OK) return status;
    const failure *found = comm_find_failure(comm);
    ddp_failure ours = {.rank = -1, .operation = "", .message = ""};
    if (found) {
        ours = (ddp_failure){.status = found->status,
                             .rank = found->rank,
                             .number = found->number,
                             .operation = found->operation,
                             .message = found->message};
    }
    return write_struct(report, &ours, sizeof ours, __func__, "report");
}

ddp_status ddp_mem_alloc(ddp_comm *comm, size_t bytes, const ddp_mem_options *options,
                         void **data) {
    ddp_status status = check_not_null((const void *)data, __func__, "data");
    if (status != DDP_OK) return status;
    *data = NULL;
    ddp_mem_options chosen;
    status = check_comm(comm, __func__);
    if (status == DDP_OK)
        status = read_struct(&chosen, sizeof chosen, options, __func__, "options");
    if (status == DDP_OK) status = check_known_device(chosen.device_type, __func__);
    if (status != DDP_OK) return status;
    if (chosen.device_type == DDP_DEVICE_CUDA)
        return device_memory_allocate(chosen.device_index, bytes, __func__, data);
    return arena_allocate_for_user(comm->context->arena, bytes, data);
}

ddp_status ddp_mem_free(void *data) {
    ddp_status status = DDP_OK;
    return !data || device_memory_free(data, &status) ? status : arena_free_for_user(data);
}
