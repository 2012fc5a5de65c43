/* The kernel sets of arm64. */
#include "kernels/cpu/set.h"

const kernel_set kernel_sets[] = {
    {.name = "scalar", .update = scalar_update},
    {.name = "neon",
     .reduce_vectors = neon_reduce,
     .transform_vectors = neon_transform,
     .update = neon_update},
    {.name = NULL},
};
