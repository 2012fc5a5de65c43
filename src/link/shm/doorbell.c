#include "link/shm/doorbell.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

void doorbell_wait(doorbell *bell, uint32_t ticket, double seconds) {
    struct timespec limit = clock_to_timespec(seconds);
    syscall(SYS_futex, &bell->rings, FUTEX_WAIT, ticket, &limit, NULL, 0);
}

void doorbell_wake(doorbell *bell) {
    atomic_fetch_add(&bell->rings, 1);
    syscall(SYS_futex, &bell->rings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
