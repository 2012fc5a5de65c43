/* How many bytes a worker may have pushed without an answer.
 *
 * TCP shares a link equally among its connections, while the servers' shares differ. With a long
 * window some links run ahead, and stand idle at the end of the step. A short one does not fill a
 * fast network. So it holds what is answered in a few milliseconds. */
#ifndef DDP_TRAIN_SERVER_WINDOW_H
#define DDP_TRAIN_SERVER_WINDOW_H

#include <stdbool.h>

#include "base/numbers.h"

#define LONGEST_WINDOW (64 * MIB)

/* For waking two threads and summing, on a host whose cores are busy. */
#define WINDOW_SECONDS 0.005

typedef struct window {
    size_t least, limit, in_flight;
    double seconds;
    size_t answered; /* since */
    double measured_at;
} window;

static inline window window_make(size_t least, double round_trip) {
    return (window){.least = least, .limit = least, .seconds = WINDOW_SECONDS + 2 * round_trip};
}

static inline bool window_has_room(const window *self, size_t bytes) {
    return self->in_flight + bytes <= self->limit;
}

static inline void window_note_answer(window *self, size_t bytes) {
    self->in_flight -= bytes;
    self->answered += bytes;
}

/* It shrinks slowly, since a pause between two buckets or steps looks like a slow network. */
static inline void window_adapt(window *self, double now) {
    double elapsed = now - self->measured_at;
    if (self->answered == 0 || elapsed < self->seconds) return;
    size_t wanted = (size_t)((double)self->answered * self->seconds / elapsed);
    wanted = size_max(size_min(wanted, LONGEST_WINDOW), self->limit - self->limit / 8);
    self->limit = size_max(wanted, self->least);
    self->answered = 0;
    self->measured_at = now;
}

#endif
