/* Takes gradients through a step of the buckets, the scaler and clipping. */
#ifndef DDP_JAX_STEP_H
#define DDP_JAX_STEP_H

#include "gradient_set.h"

/* The gradients and then the terms are the call's first operands, and the report is the result
 * after the leaves. `applies`, which may be null, gets whether an optimizer should take the step;
 * that needs a report. */
ddp_status step_reduce(call *self, gradient_set *set, bool *applies);

#endif
