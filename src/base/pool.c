#include "base/pool.h"

#include <stdalign.h>
#include <stdlib.h>

#include "base/numbers.h"

#define MOST_SPARE (8 * MIB)

/* Room beyond each power of two, so that a header in front of such a payload does not double it. */
enum { SLACK = 256 };

typedef struct pool_piece {
    struct pool_piece *next;
    int shift;
    alignas(max_align_t) char data[];
} pool_piece;

static size_t capacity(int shift) { return ((size_t)1 << shift) + SLACK; }

void *pool_take(pool *self, size_t bytes) {
    int shift = 6;
    while (capacity(shift) < bytes) shift++;
    pool_piece *piece = self->spare[shift];
    if (piece) {
        self->spare[shift] = piece->next;
        self->spare_bytes -= capacity(shift);
    } else {
        piece = malloc(sizeof *piece + capacity(shift));
        if (!piece) return NULL;
        piece->shift = shift;
    }
    return piece->data;
}

void pool_give(pool *self, void *data) {
    if (!data) return;
    pool_piece *piece = (void *)((char *)data - offsetof(pool_piece, data));
    if (!self->keeps_all && self->spare_bytes + capacity(piece->shift) > MOST_SPARE) {
        free(piece);
        return;
    }
    piece->next = self->spare[piece->shift];
    self->spare[piece->shift] = piece;
    self->spare_bytes += capacity(piece->shift);
}

void pool_empty(pool *self) {
    for (size_t shift = 0; shift < sizeof self->spare / sizeof self->spare[0]; shift++) {
        while (self->spare[shift]) {
            pool_piece *piece = self->spare[shift];
            self->spare[shift] = piece->next;
            free(piece);
        }
    }
    self->spare_bytes = 0;
}
