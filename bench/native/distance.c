#include "distance.h"

#include <math.h>
#include <time.h>

enum { BATCHES = 15, HOPS = 100 };

double measure_distance(atomic_ulong *ball, int rank) {
    static unsigned long rallies;
    double least = INFINITY;
    for (int batch = 0; batch < BATCHES; batch++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int i = 0; i < HOPS / 2; i++) {
            unsigned long turn = 2 * rallies++ + rank;
            while (atomic_load_explicit(ball, memory_order_acquire) != turn) relax();
            atomic_store_explicit(ball, turn + 1, memory_order_release);
        }
        clock_gettime(CLOCK_MONOTONIC, &end);
        double took =
            (double)(end.tv_sec - start.tv_sec) * 1e9 + (double)(end.tv_nsec - start.tv_nsec);
        if (took < least) least = took;
    }
    return least / HOPS;
}
