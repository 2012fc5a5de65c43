#include "bench/pattern.h"

#include <string.h>

/* A positive float's bits without the last few, rounded to nearest even. */
static uint32_t leading_bits(float value, int dropped) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

/* `value` is positive and within float16's range. */
static void encode(ddp_dtype dtype, int32_t value, void *element) {
    enum { FLOAT16_EXPONENT_SHIFT = (127 - 15) << 10 };
    union {
        float float32;
        double float64;
        uint8_t bits8;
        uint16_t bits16;
        int32_t int32;
        int64_t int64;
    } as = {.int64 = value};
    if (dtype == DDP_FLOAT32) as.float32 = (float)value;
    if (dtype == DDP_FLOAT64) as.float64 = value;
    if (dtype == DDP_BFLOAT16) as.bits16 = (uint16_t)leading_bits((float)value, 16);
    if (dtype == DDP_FLOAT16) {
        as.bits16 = (uint16_t)(leading_bits((float)value, 13) - FLOAT16_EXPONENT_SHIFT);
    }
    if (dtype == DDP_INT8 || dtype == DDP_UINT8) as.bits8 = (uint8_t)value;
    if (dtype == DDP_INT32) as.int32 = value;
    memcpy(element, &as, ddp_dtype_size(dtype));
}

void pattern_make(pattern *made, ddp_dtype dtype, int first_rank, int ranks, long call) {
    size_t size = ddp_dtype_size(dtype), period_bytes = PATTERN_PERIOD * size;
    made->element_size = size;
    for (long i = 0; i < PATTERN_PERIOD; i++) {
        int32_t sum = 0;
        for (long rank = first_rank; rank < first_rank + ranks; rank++) {
            sum += (int32_t)(1 + (i + call + rank * rank) % PATTERN_PERIOD);
        }
        encode(dtype, sum, made->bytes + i * size);
    }
    for (size_t at = period_bytes; at < PATTERN_ELEMENTS * size; at += period_bytes) {
        memcpy(made->bytes + at, made->bytes, period_bytes);
    }
}

static size_t bytes_from(const pattern *source, size_t at, size_t count) {
    return (count - at < PATTERN_ELEMENTS ? count - at : PATTERN_ELEMENTS) * source->element_size;
}

void pattern_fill(const pattern *source, void *data, size_t count) {
    for (size_t at = 0; at < count; at += PATTERN_ELEMENTS) {
        memcpy((char *)data + at * source->element_size, source->bytes,
               bytes_from(source, at, count));
    }
}

bool pattern_matches(const pattern *expected, const void *data, size_t count) {
    for (size_t at = 0; at < count; at += PATTERN_ELEMENTS) {
        const char *part = (const char *)data + at * expected->element_size;
        if (memcmp(part, expected->bytes, bytes_from(expected, at, count)) != 0) return false;
    }
    return true;
}
