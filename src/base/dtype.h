/* Facts about element types and reductions. Unknown values give 0, false or NULL. */
#ifndef DDP_BASE_DTYPE_H
#define DDP_BASE_DTYPE_H

#include <stdbool.h>

#include "ddp_abi.h"

/* Inline, since the smallest operations ask several times. */
static inline size_t dtype_size(ddp_dtype dtype) {
    switch (dtype) {
    case DDP_FLOAT64:
    case DDP_INT64:
        return 8;
    case DDP_FLOAT32:
    case DDP_INT32:
        return 4;
    case DDP_FLOAT16:
    case DDP_BFLOAT16:
        return 2;
    case DDP_INT8:
    case DDP_UINT8:
        return 1;
    default:
        return 0;
    }
}

bool dtype_is_float(ddp_dtype dtype);
const char *dtype_name(ddp_dtype dtype);
const char *reduction_name(ddp_op op);

#endif
