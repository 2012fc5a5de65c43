/* Preloaded: flips a bit in the last value of each float32 allreduce on rank 1. */
#include <dlfcn.h>

#include "ddp_abi.h"

ddp_status ddp_allreduce(ddp_comm *comm, const void *in, void *out, size_t count, ddp_dtype dtype,
                         ddp_op op, const ddp_call_options *options, ddp_work **work) {
    __typeof__(ddp_allreduce) *real = dlsym(RTLD_NEXT, "ddp_allreduce");
    __typeof__(ddp_comm_rank) *rank_of = dlsym(RTLD_NEXT, "ddp_comm_rank");
    ddp_status status = real(comm, in, out, count, dtype, op, options, work);
    if (dtype == DDP_FLOAT32 && rank_of(comm) == 1) ((uint32_t *)out)[count - 1] ^= 1;
    return status;
}
