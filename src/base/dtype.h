/* Facts about element types and reductions. Unknown values give 0, false or NULL. */
#ifndef DDP_BASE_DTYPE_H
#define DDP_BASE_DTYPE_H

#include <stdbool.h>

#include "ddp_abi.h"

size_t dtype_size(ddp_dtype dtype);
bool dtype_is_float(ddp_dtype dtype);
const char *dtype_name(ddp_dtype dtype);
const char *reduction_name(ddp_op op);

#endif
