/* The kernel sets of x86-64, and what each needs of the CPU and the operating system. */
#include <cpuid.h>

#include "kernels/cpu/set.h"

/* Older compilers' __builtin_cpu_supports does not know F16C. */
static bool has_f16c(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

static bool has_avx2(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

const kernel_set kernel_sets[] = {
    {.name = "scalar", .update = scalar_update},
    {.name = "avx2",
     .is_supported = has_avx2,
     .reduce_vectors = avx2_reduce,
     .transform_vectors = avx2_transform,
     .update = avx2_update,
     .copy = avx2_copy},
    {.name = "avx512",
     .is_supported = has_avx512,
     .reduce_vectors = avx512_reduce,
     .transform_vectors = avx512_transform,
     .update = avx512_update,
     .copy = avx2_copy},
    {.name = NULL},
};
