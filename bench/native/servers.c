/* Usage: servers VALUES STEPS NAME=STRATEGY[,SERVER...]...
 * The sets take turns, a step each. Rank 0 prints each one's median seconds at the slowest rank. A
 * parameter server's step includes its update. Every result is checked. */
#include <string.h>

#include "require.h"
#include "seconds.h"

enum { TENSORS = 24, MOST_SETS = 8, MOST_STEPS = 100 };

typedef struct contender {
    const char *name;
    ddp_strategy strategy;
    ddp_buckets *set;
    double seconds[MOST_STEPS + 1];
} contender;

static int compare(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) -
           (*(const double *)one < *(const double *)other);
}

static contender enter(ddp_comm *comm, char *description, size_t values) {
    contender made = {.name = strsep(&description, "=")};
    made.strategy = (ddp_strategy)strtol(strsep(&description, ","), NULL, 10);
    const ddp_buckets_options options = {
        .struct_size = sizeof options, .strategy = made.strategy, .servers = description};
    require_ok(ddp_buckets_create(comm, &options, &made.set));
    for (size_t i = 1; i <= TENSORS; i++) { /* of very different sizes */
        const ddp_tensor tensor = {.struct_size = sizeof tensor,
                                   .count = values * 2 * i / (TENSORS * (TENSORS + 1)),
                                   .dtype = DDP_FLOAT32};
        require_ok(ddp_buckets_declare(made.set, &tensor, NULL));
    }
    require_ok(ddp_buckets_commit(made.set));
    return made;
}

static void fill(const contender *each, int rank) {
    for (int32_t t = 0; t < TENSORS; t++) {
        ddp_region place = {.struct_size = sizeof place};
        require_ok(ddp_buckets_gradient(each->set, t, &place));
        float *values = place.data;
        for (size_t i = 0; i < place.count; i++) values[i] = (float)(rank + 1) * (float)(i & 255);
    }
}

static void check(const contender *each, int ranks, int steps_so_far) {
    int has_parameters = each->strategy == DDP_STRATEGY_PARAMETER_SERVER;
    float factor = (float)(ranks * (ranks + 1)) / 2 * (float)(has_parameters ? -steps_so_far : 1);
    for (int32_t t = 0; t < TENSORS; t++) {
        ddp_region place = {.struct_size = sizeof place};
        require_ok(
            (has_parameters ? ddp_buckets_parameter : ddp_buckets_gradient)(each->set, t, &place));
        const float *values = place.data;
        size_t wrong = 0;
        for (size_t i = 0; i < place.count; i++) wrong += values[i] != factor * (float)(i & 255);
        if (wrong == 0) continue;
        fprintf(stderr, "%s: tensor %d has %zu wrong values.\n", each->name, t, wrong);
        exit(1);
    }
}

static double time_step(ddp_comm *comm, const contender *each) {
    const ddp_optimizer plain = {.struct_size = sizeof plain, .kind = DDP_SGD, .learning_rate = 1};
    require_ok(ddp_barrier(comm, NULL, NULL));
    double start = seconds_on(CLOCK_MONOTONIC);
    require_ok(ddp_buckets_begin(each->set, 1, ddp_comm_size(comm), 1));
    for (int32_t t = TENSORS; t-- > 0;) require_ok(ddp_buckets_ready(each->set, t));
    require_ok(ddp_buckets_finish(each->set, NULL));
    if (each->strategy == DDP_STRATEGY_PARAMETER_SERVER)
        require_ok(ddp_buckets_update(each->set, &plain, 1, NULL, NULL));
    double seconds = seconds_on(CLOCK_MONOTONIC) - start;
    require_ok(ddp_allreduce(comm, &seconds, &seconds, 1, DDP_FLOAT64, DDP_MAX, NULL, NULL));
    return seconds;
}

int main(int argc, char **argv) {
    int count = argc - 3, steps = count > 0 ? (int)strtol(argv[2], NULL, 10) : 0;
    if (count > MOST_SETS || steps < 1 || steps > MOST_STEPS) return 2;
    ddp_comm *comm = NULL;
    require_ok(ddp_comm_create(NULL, &comm));
    contender all[MOST_SETS];
    for (int i = 0; i < count; i++) all[i] = enter(comm, argv[3 + i], strtoul(argv[1], NULL, 10));
    for (int step = 0; step <= steps; step++) { /* the first is not counted */
        for (contender *each = all; each < all + count; each++) {
            fill(each, ddp_comm_rank(comm));
            each->seconds[step] = time_step(comm, each);
            check(each, ddp_comm_size(comm), step + 1);
        }
    }
    for (contender *each = all; each < all + count; each++) {
        qsort(each->seconds + 1, (size_t)steps, sizeof(double), compare);
        if (ddp_comm_rank(comm) == 0) printf("%s %g\n", each->name, each->seconds[1 + steps / 2]);
        require_ok(ddp_buckets_destroy(each->set));
    }
    require_ok(ddp_comm_destroy(comm));
    return 0;
}
