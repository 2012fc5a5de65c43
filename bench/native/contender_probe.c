/* The limit: the least that two ranks must do, with no checks, deadlines or sleeping.
 * Variants: "in-place" on shared memory, or private buffers "staged" through a shared ring. */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "harness.h"

enum { SLOTS = 2, SLOT_COUNT = 32 << 10, LINE_COUNT = 16, PAGE_COUNT = 1024 };

static int own_rank;
static bool is_staged;
static float (*ring)[SLOTS][SLOT_COUNT]; /* by rank */
static float *shared_buffers;
static size_t shared_stride;

void contender_open(const char *variant, int rank) {
    own_rank = rank;
    is_staged = strcmp(variant, "staged") == 0;
    ring = harness_map_shared(RANKS * sizeof *ring);
}

void contender_allocate(size_t count, buffer_parts *buffer) {
    if (is_staged) {
        harness_set_one_part(buffer, harness_allocate_private(count), count);
        return;
    }
    shared_stride = (count + PAGE_COUNT - 1) / PAGE_COUNT * PAGE_COUNT;
    shared_buffers = harness_map_shared(RANKS * shared_stride * sizeof(float));
    harness_set_one_part(buffer, shared_buffers + own_rank * shared_stride, count);
}

static void add_into(float *restrict own, const float *restrict other, size_t count) {
    for (size_t i = 0; i < count; i++) own[i] += other[i];
}

static void add_into_both(float *restrict own, float *restrict other, size_t count) {
    for (size_t i = 0; i < count; i++) {
        float sum = own[i] + other[i];
        own[i] = sum;
        other[i] = sum;
    }
}

/* A rank refills a slot two meetings later, when the other has certainly read it. */
static void reduce_staged(float *data, size_t count) {
    static int slot;
    for (size_t done = 0; done < count; done += SLOT_COUNT) {
        size_t part = count - done < SLOT_COUNT ? count - done : SLOT_COUNT;
        slot = (slot + 1) % SLOTS;
        memcpy(ring[own_rank][slot], data + done, part * sizeof(float));
        harness_meet();
        add_into(data + done, ring[1 - own_rank][slot], part);
    }
}

static void reduce_in_place(float *data, size_t count) {
    float *other = shared_buffers + (1 - own_rank) * shared_stride;
    size_t middle = count / 2 / LINE_COUNT * LINE_COUNT;
    size_t first = own_rank == 0 ? 0 : middle, end = own_rank == 0 ? middle : count;
    harness_meet();
    add_into_both(data + first, other + first, end - first);
    harness_meet();
}

void contender_allreduce(const buffer_parts *buffer) {
    (is_staged ? reduce_staged : reduce_in_place)(buffer->parts[0].data, buffer->parts[0].count);
}

void contender_free(const buffer_parts *buffer) {
    if (is_staged) {
        free(buffer->parts[0].data);
    } else {
        munmap(shared_buffers, RANKS * shared_stride * sizeof(float));
    }
}

void contender_close(void) { munmap(ring, RANKS * sizeof *ring); }
