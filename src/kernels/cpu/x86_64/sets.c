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

/* Zen 5 and later. Zen 3 is known to be slow at the string instruction for some alignments. */
static bool has_fast_strings;

__attribute__((constructor)) static void find_fast_strings(void) {
    enum { ZEN_5 = 0x1A };
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    has_fast_strings = __builtin_cpu_is("amd") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
                       (eax >> 8 & 0xF) + (eax >> 20 & 0xFF) >= ZEN_5;
}

/* There the instruction takes the target's lines without reading them, which halves a copy to or
 * from another CPU's cache. libc does not use it on every AMD. */
static void copy(char *target, const char *source, size_t bytes) {
    if (has_fast_strings) {
        __asm__ volatile("rep movsb" : "+D"(target), "+S"(source), "+c"(bytes) : : "memory");
    } else {
        avx2_copy(target, source, bytes);
    }
}

const kernel_set kernel_sets[] = {
    {.name = "scalar", .update = scalar_update},
    {.name = "avx2",
     .is_supported = has_avx2,
     .reduce_vectors = avx2_reduce,
     .transform_vectors = avx2_transform,
     .update = avx2_update,
     .copy = copy},
    {.name = "avx512",
     .is_supported = has_avx512,
     .reduce_vectors = avx512_reduce,
     .transform_vectors = avx512_transform,
     .update = avx512_update,
     .copy = copy},
    {.name = NULL},
};
