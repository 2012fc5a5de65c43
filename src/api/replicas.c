/* The exported function that compares tensors between the ranks. */
#include <stdlib.h>

#include "api/checks.h"
#include "api/tensor_list.h"
#include "comm/comm.h"
#include "train/drift.h"

static const char function[] = "ddp_check_replicas";

ddp_status ddp_check_replicas(ddp_comm *comm, const ddp_tensor *tensors, size_t count) {
    ddp_status status = check_comm(comm, function);
    if (status != DDP_OK) return status;
    ddp_tensor *ours = NULL;
    status = read_tensor_list(tensors, count, function, "tensors", &ours);
    if (status == DDP_OK) {
        status = drift_check_all(comm, ours, count);
    } else {
        comm_refuse(comm, status_message());
    }
    free(ours);
    return status;
}
