/* The handler that gives every rank the whole mean gradient. */
#include "step.h"

static ddp_status run(call *self) {
    gradient_set *set = NULL;
    ddp_status status = gradient_set_for(self, &set);
    if (status == DDP_OK) status = step_reduce(self, set, NULL);
    return status == DDP_OK ? gradient_set_copy_out(set, self, set->in_buckets) : status;
}

CALL_HANDLERS(ddp_jax_average_cpu, ddp_jax_average_cuda, run)
