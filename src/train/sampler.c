/* Checkpoints hold only a place in the order, so no constant or step here may ever change. */
#include "train/sampler.h"

/* SplitMix64's increment and output function. */
#define INCREMENT UINT64_C(0x9e3779b97f4a7c15)

static uint64_t mix(uint64_t value) {
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

static uint64_t next_random(uint64_t *state) {
    *state += INCREMENT;
    return mix(*state);
}

/* Two samples keep their distance through a round with probability 1/2, so the rounds grow with the
 * number of pairs. */
static int rounds_for(uint64_t count) {
    int rounds = 24;
    for (; count > 0; count >>= 1) rounds += 2;
    return rounds;
}

/* Hoang, Morris and Rogaway's swap-or-not shuffle. Each round pairs the places that add up to a
 * random sum, and swaps each pair or not. Unlike a Feistel network it permutes any count directly,
 * and is even for tiny ones too. */
static void shuffle(const ddp_sampler *sampler, uint64_t *places, size_t place_count) {
    const uint64_t count = sampler->count;
    uint64_t state = mix(mix(mix(sampler->seed + INCREMENT) + sampler->epoch) + count);
    for (int round = rounds_for(count); round > 0; round--) {
        const uint64_t sum = next_random(&state) % count;
        const uint64_t salt = next_random(&state);
        for (size_t i = 0; i < place_count; i++) {
            /* Masks, since a branch here would be mispredicted half of the time. */
            const uint64_t place = places[i];
            const uint64_t partner = sum - place + (count & -(uint64_t)(place > sum));
            const uint64_t swap = mix((place > partner ? place : partner) ^ salt) >> 63;
            places[i] = place ^ ((place ^ partner) & -swap);
        }
    }
}

static uint64_t step_size(const ddp_sampler *sampler) {
    return (uint64_t)sampler->ranks * sampler->batch_size;
}

uint64_t sampler_steps(const ddp_sampler *sampler) {
    const uint64_t left = sampler->count - sampler->start;
    const int keeps_rest = !(sampler->flags & DDP_SAMPLER_DROP_LAST);
    return (left / step_size(sampler)) + (keeps_rest && left % step_size(sampler) > 0);
}

size_t sampler_batch(const ddp_sampler *sampler, uint64_t step, int32_t rank, uint64_t *indices) {
    if (step >= sampler_steps(sampler)) return 0;
    const uint64_t step_start = sampler->start + (step * step_size(sampler));
    const uint64_t left = sampler->count - step_start;
    const uint64_t total = left < step_size(sampler) ? left : step_size(sampler);
    const uint64_t each = total / (uint64_t)sampler->ranks;
    const uint64_t extra = total % (uint64_t)sampler->ranks;
    const uint64_t before = (uint64_t)rank;
    const uint64_t first = step_start + (before * each) + (before < extra ? before : extra);
    const size_t count = each + (before < extra);
    for (size_t i = 0; i < count; i++) indices[i] = first + i;
    if (sampler->flags & DDP_SAMPLER_SHUFFLE) shuffle(sampler, indices, count);
    return count;
}
