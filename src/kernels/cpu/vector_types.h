/* The types that vector code is written in, and the few operations that each instruction set must
 * supply because compilers do not find them. The including file defines VECTOR_BYTES. */
#ifndef DDP_KERNELS_CPU_VECTOR_TYPES_H
#define DDP_KERNELS_CPU_VECTOR_TYPES_H

#include <stdint.h>

/* A register. Casts between these keep the bits. */
typedef uint64_t vector __attribute__((vector_size(VECTOR_BYTES)));
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef double doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t int8s __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t uint8s __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t int32s __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t uint32s __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t int64s __attribute__((vector_size(VECTOR_BYTES)));

/* Narrower elements that widen to one register. */
typedef uint16_t half_uint16s __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef int32_t half_int32s __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef uint8_t quarter_uint8s __attribute__((vector_size(VECTOR_BYTES / 4)));

static inline floats widen_float16s(half_uint16s bits);
static inline half_uint16s round_to_float16s(floats values);
static inline uint32s widen_uint16s(half_uint16s values);
static inline half_uint16s narrow_to_uint16s(uint32s values); /* which all fit */
static inline doubles widen_low_floats(floats values);
static inline doubles widen_high_floats(floats values);
static inline floats replace_nans(floats values, floats replacement);
static inline uint32s max_uint32s(uint32s a, uint32s b);

/* total + values * values, for widened floats. Their squares are exact, so fusing changes nothing.
 */
static inline doubles add_exact_squares(doubles total, doubles values);

#endif
