/* Where the threads of one rank sleep, in memory that its neighbours can reach.
 *
 * A sleeper arms the bell, looks once more for what it awaits, and then waits. A waker publishes,
 * and then rings. One of the two always sees the other, and a ring with no sleeper costs a load. */
#ifndef DDP_LINK_SHM_DOORBELL_H
#define DDP_LINK_SHM_DOORBELL_H

#include <stdatomic.h>
#include <stdint.h>

typedef struct doorbell {
    _Atomic uint32_t rings;
    _Atomic uint32_t sleepers;
} doorbell;

/* Returns the ticket for doorbell_wait. Every arm needs a disarm. */
static inline uint32_t doorbell_arm(doorbell *bell) {
    atomic_fetch_add(&bell->sleepers, 1);
    return atomic_load(&bell->rings);
}

static inline void doorbell_disarm(doorbell *bell) { atomic_fetch_sub(&bell->sleepers, 1); }

/* Returns at a ring since the ticket, at a signal, or after the time. */
void doorbell_wait(doorbell *bell, uint32_t ticket, double seconds);

void doorbell_wake(doorbell *bell);

/* What was published must have been stored with sequential consistency, or under a lock that the
 * sleeper holds while it looks. */
static inline void doorbell_ring(doorbell *bell) {
    if (atomic_load(&bell->sleepers) != 0) doorbell_wake(bell);
}

#endif
