/* Facts about element types and reductions. Unknown values give 0, false or NULL. */
#ifndef DDP_BASE_DTYPE_H
#define DDP_BASE_DTYPE_H

#include <stdbool.h>

#include "ddp_abi.h"

enum { DTYPE_END = DDP_INT64 + 1 };
extern const uint8_t dtype_sizes[DTYPE_END];

/* Inline, since the smallest operations ask several times. */
static inline size_t dtype_size(ddp_dtype dtype) {
    return dtype_sizes[(uint32_t)dtype < DTYPE_END ? dtype : 0];
}

bool dtype_is_float(ddp_dtype dtype);
const char *dtype_name(ddp_dtype dtype);
const char *reduction_name(ddp_op op);

#endif
