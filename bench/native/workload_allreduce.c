/* A case is the bytes of an in-place sum allreduce. */
#include <stdbool.h>
#include <stdlib.h>

#include "harness.h"

static buffer_parts buffer;
static int rank;

void workload_create(const char *name, int own_rank) {
    size_t count = strtoull(name, NULL, 10) / sizeof(float);
    if (count == 0) harness_fail("bad BYTES");
    rank = own_rank;
    contender_allocate(count, &buffer);
}

/* Rank r contributes r + 1 times this. */
static float base_value(size_t index, size_t call) { return (float)(int)((index + call) & 0xffff); }

/* As a backward pass would: the data starts in this rank's cache, if it fits. */
void workload_rewrite(size_t call) {
    float factor = (float)(rank + 1);
    for (size_t p = 0; p < buffer.part_count; p++) {
        float *data = buffer.parts[p].data;
        for (size_t i = 0; i < buffer.parts[p].count; i++) data[i] = factor * base_value(i, call);
    }
}

void workload_check(size_t call) {
    bool wrong = false;
    for (size_t p = 0; p < buffer.part_count; p++) {
        const float *data = buffer.parts[p].data;
        for (size_t i = 0; i < buffer.parts[p].count; i++) {
            wrong |= data[i] != 3 * base_value(i, call);
        }
    }
    if (wrong) harness_fail("the result is wrong");
}

void workload_run(void) { contender_allreduce(&buffer); }

void workload_destroy(void) { contender_free(&buffer); }
