/* One of NCCL's communicators, in non-blocking mode, so that it can be aborted while it connects.
 * One thread at a time opens it or enqueues, with the device entered; any may poll or end it. */
#ifndef DDP_ENGINE_NCCL_NCCL_COMM_H
#define DDP_ENGINE_NCCL_NCCL_COMM_H

#include "engine/collective.h"
#include "engine/nccl/nccl_api.h"
#include "kernels/cuda/gpu.h"

typedef struct nccl_comm nccl_comm;

/* After nccl_load. */
ddp_status nccl_comm_create(gpu *device, int rank, int size, nccl_comm **created);

/* These two give DDP_PENDING while NCCL is at work. Poll then, before any other call. */
ddp_status nccl_comm_connect(nccl_comm *self, const nccl_id *id);

/* Calls that are enqueued together progress together. */
typedef struct nccl_call {
    const collective *call;
    int peer; /* of a send or a receive */
} nccl_call;
ddp_status nccl_comm_enqueue(nccl_comm *self, const nccl_call *calls, size_t count,
                             gpu_stream stream);

/* DDP_OK, DDP_PENDING or an error. Never blocks. */
ddp_status nccl_comm_poll(nccl_comm *self);

/* Ends it on a thread of its own, since that can block; only the first call counts. Unless it
 * `aborts`, what the peers have yet to receive is sent first. */
void nccl_comm_end(nccl_comm *self, bool aborts);
bool nccl_comm_has_ended(const nccl_comm *self);

/* After nccl_comm_end. Accepts NULL. */
void nccl_comm_release(nccl_comm *self);

/* Memory that NCCL can use without a copy of its own, where its version and the network allow. */
typedef struct nccl_memory {
    void *data;
    void *registration;
    bool is_nccls;
} nccl_memory;

/* `self` may be NULL, for plain memory. */
ddp_status nccl_memory_allocate(nccl_comm *self, gpu *device, size_t bytes, nccl_memory *memory);
void nccl_memory_free(nccl_comm *self, gpu *device, nccl_memory *memory);

#endif
