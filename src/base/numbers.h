/* Arithmetic on sizes. */
#ifndef DDP_BASE_NUMBERS_H
#define DDP_BASE_NUMBERS_H

#include <stddef.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

enum { CACHE_LINE = 64 };

static inline size_t size_min(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t size_max(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t size_divide_up(size_t value, size_t unit) { return (value + unit - 1) / unit; }
static inline size_t size_round_up(size_t value, size_t unit) {
    return size_divide_up(value, unit) * unit;
}

#endif
