/* Says libddp's operations in NCCL's terms. */
#ifndef DDP_ENGINE_NCCL_OPERATIONS_H
#define DDP_ENGINE_NCCL_OPERATIONS_H

#include "engine/collective.h"
#include "engine/nccl/nccl_api.h"

typedef struct nccl_target {
    nccl_handle handle;
    nccl_stream stream;
    int rank, size;
    void *scratch; /* a byte of the device's memory, for barriers */
} nccl_target;

/* False for a reduction that NCCL lacks, or would give another meaning. */
bool nccl_has_reduction(const signature *agreed);

/* Within an NCCL group. `peer` is for a send or a receive. */
nccl_result nccl_issue(const nccl_target *target, const collective *call, int peer);

#endif
