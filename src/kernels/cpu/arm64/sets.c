/* The kernel sets of arm64. */
#include "kernels/cpu/set.h"

const kernel_set kernel_sets[] = {
    {.name = "scalar"},
    {.name = "neon", .reduce_vectors = neon_reduce, .transform_vectors = neon_transform},
    {.name = NULL},
};
