/* The exported function that compares tensors between the ranks. */
#include <errno.h>
#include <stdlib.h>

#include "api/checks.h"
#include "base/limits.h"
#include "comm/comm.h"
#include "train/drift.h"

static const char function[] = "ddp_check_replicas";

static ddp_status read_tensor(ddp_tensor *ours, const void *theirs) {
    size_t bytes = 0;
    ddp_status status = read_struct(ours, sizeof *ours, theirs, function, "tensors");
    if (status == DDP_OK) status = check_host_device(ours->device_type, function);
    if (status == DDP_OK) status = check_elements(ours->count, ours->dtype, 1, function, &bytes);
    if (status == DDP_OK && bytes > 0)
        status = check_not_null(ours->data, function, "a tensor's data");
    if (!ours->name) ours->name = "";
    return status;
}

static ddp_status read_tensors(const ddp_tensor *theirs, size_t count, ddp_tensor **ours) {
    if (count > LIMIT_TENSORS) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: count is %zu, but one call takes at most %d tensors.", function,
                           count, LIMIT_TENSORS);
    }
    ddp_status status = count > 0 ? check_not_null(theirs, function, "tensors") : DDP_OK;
    if (status != DDP_OK) return status;
    *ours = calloc(count + 1, sizeof **ours);
    if (!*ours) return status_fail_errno(ENOMEM, "Cannot compare the ranks' tensors");
    for (size_t i = 0; status == DDP_OK && i < count; i++)
        status = read_tensor(&(*ours)[i], (const char *)theirs + i * theirs->struct_size);
    return status;
}

ddp_status ddp_check_replicas(ddp_comm *comm, const ddp_tensor *tensors, size_t count) {
    ddp_status status = check_comm(comm, function);
    if (status != DDP_OK) return status;
    ddp_tensor *ours = NULL;
    status = read_tensors(tensors, count, &ours);
    if (status == DDP_OK) {
        status = drift_check_all(comm, ours, count);
    } else {
        comm_refuse(comm, status_message());
    }
    free(ours);
    return status;
}
