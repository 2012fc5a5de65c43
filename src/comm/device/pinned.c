#include "comm/device/pinned.h"

#include <pthread.h>

#include "base/numbers.h"

/* Lies just before the memory that is handed out. */
typedef struct piece {
    struct piece *next;
    size_t capacity;
} piece;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static piece *spare[GPU_MOST_DEVICES];

/* In steps of at most a quarter, so that sizes that vary still find each other's pieces. */
static size_t round_up(size_t bytes) {
    size_t step = 4 * KIB;
    while (step * 8 <= bytes) step *= 2;
    return size_round_up(bytes, step);
}

static piece *take_best_fit(piece **first, size_t bytes) {
    piece **best = NULL;
    for (piece **link = first; *link; link = &(*link)->next) {
        size_t capacity = (*link)->capacity;
        if (capacity >= bytes && (!best || capacity < (*best)->capacity)) best = link;
    }
    piece *found = best ? *best : NULL;
    if (found) *best = found->next;
    return found;
}

ddp_status pinned_take(gpu *device, size_t bytes, void **data) {
    pthread_mutex_lock(&lock);
    void *found = take_best_fit(&spare[gpu_index(device)], bytes);
    pthread_mutex_unlock(&lock);
    if (!found) {
        size_t capacity = round_up(bytes);
        ddp_status status = gpu_allocate_pinned(device, CACHE_LINE + capacity, &found);
        if (status != DDP_OK) return status;
        ((piece *)found)->capacity = capacity;
    }
    *data = (char *)found + CACHE_LINE;
    return DDP_OK;
}

void pinned_give(gpu *device, void *data) {
    if (!data) return;
    piece *given = (void *)((char *)data - CACHE_LINE);
    pthread_mutex_lock(&lock);
    given->next = spare[gpu_index(device)];
    spare[gpu_index(device)] = given;
    pthread_mutex_unlock(&lock);
}
