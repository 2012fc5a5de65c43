/* Sums for the probes, and for MPI libraries that lack the type. The compiler vectorises them. */
#ifndef DDP_BENCH_BFLOAT16_H
#define DDP_BENCH_BFLOAT16_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef uint32_t bfloat16_pair __attribute__((aligned(2), may_alias));

/* In the upper half of the words. Rounds to the nearest even. */
static inline uint32_t bfloat16_sum(uint32_t left, uint32_t right) {
    float a, b;
    memcpy(&a, &left, sizeof a);
    memcpy(&b, &right, sizeof b);
    float sum = a + b;
    uint32_t bits;
    memcpy(&bits, &sum, sizeof bits);
    return (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

/* Two at a time need no shuffles. */
static inline uint32_t bfloat16_pair_sum(uint32_t left, uint32_t right) {
    return bfloat16_sum(left & 0xffff0000, right & 0xffff0000) |
           bfloat16_sum(left << 16, right << 16) >> 16;
}

static inline void bfloat16_add_into(uint16_t *restrict own, const uint16_t *restrict other,
                                     size_t count) {
    bfloat16_pair *own_pairs = (bfloat16_pair *)own;
    const bfloat16_pair *other_pairs = (const bfloat16_pair *)other;
    for (size_t i = 0; i < count / 2; i++)
        own_pairs[i] = bfloat16_pair_sum(own_pairs[i], other_pairs[i]);
    if (count % 2) own[count - 1] = (uint16_t)bfloat16_pair_sum(own[count - 1], other[count - 1]);
}

#endif
