/* Usage: growth tensors|bytes|communicators AMOUNT, or growth join.
 *
 * Rank 0 prints the seconds that each phase takes at that amount, to be compared with another. */
#include <string.h>

#include "require.h"
#include "seconds.h"

enum { STEPS = 7, SMALL_TENSOR = 64, LARGE_TENSOR = 1 << 20, MOST_COMMUNICATORS = 1 << 17 };

static ddp_comm *comm;

static double start_together(void) {
    require_ok(ddp_barrier(comm, NULL, NULL));
    return seconds_on(CLOCK_MONOTONIC);
}

static double since(double start) { return seconds_on(CLOCK_MONOTONIC) - start; }

static void report(const char *name, double own, ddp_op over_ranks) {
    require_ok(ddp_allreduce(comm, &own, &own, 1, DDP_FLOAT64, over_ranks, NULL, NULL));
    if (ddp_comm_rank(comm) == 0) printf("%s %.9f\n", name, own);
}

static void require_value(float found, float expected) {
    if (found == expected) return;
    fprintf(stderr, "a result is %g, not %g\n", found, expected);
    exit(1);
}

static float *place_of(ddp_buckets *set, int32_t index, int is_parameter) {
    ddp_region region = {.struct_size = sizeof region};
    require_ok((is_parameter ? ddp_buckets_parameter : ddp_buckets_gradient)(set, index, &region));
    return region.data;
}

static ddp_buckets *commit_set(ddp_strategy strategy, int32_t tensors, size_t count) {
    const ddp_buckets_options options = {.struct_size = sizeof options, .strategy = strategy};
    ddp_buckets *set = NULL;
    require_ok(ddp_buckets_create(comm, &options, &set));
    for (int32_t i = 0; i < tensors; i++) {
        char name[32];
        snprintf(name, sizeof name, "layers.%d.weight", (int)i);
        const ddp_tensor tensor = {
            .struct_size = sizeof tensor, .name = name, .count = count, .dtype = DDP_FLOAT32};
        require_ok(ddp_buckets_declare(set, &tensor, NULL));
    }
    require_ok(ddp_buckets_commit(set));
    return set;
}

/* The fastest of a few, since the first faults pages in. */
static double time_steps(ddp_buckets *set, int32_t tensors, int updates) {
    const ddp_optimizer sgd = {.struct_size = sizeof sgd, .kind = DDP_SGD, .learning_rate = 1};
    double best = 1e9;
    for (int step = 0; step < STEPS; step++) {
        for (int32_t i = 0; i < tensors; i++) *place_of(set, i, 0) = 2;
        double start = start_together();
        require_ok(ddp_buckets_begin(set, 1, 1, 1));
        for (int32_t i = tensors; i-- > 0;) require_ok(ddp_buckets_ready(set, i));
        require_ok(ddp_buckets_finish(set, NULL));
        if (updates) require_ok(ddp_buckets_update(set, &sgd, 1, NULL, NULL));
        double seconds = since(start);
        if (seconds < best) best = seconds;
    }
    for (int32_t i = 0; i < tensors; i++)
        require_value(*place_of(set, i, updates), updates ? -2 * STEPS : 2);
    return best;
}

static void measure_sets(int32_t tensors, size_t count) {
    double start = start_together();
    ddp_buckets *set = commit_set(DDP_STRATEGY_ALLREDUCE, tensors, count);
    report("commit", since(start), DDP_MAX);
    report("step", time_steps(set, tensors, 0), DDP_MAX);
    require_ok(ddp_buckets_destroy(set));
    set = commit_set(DDP_STRATEGY_SHARDED, tensors, count);
    report("sharded_step", time_steps(set, tensors, 1), DDP_MAX);
    require_ok(ddp_buckets_destroy(set));
}

static void sum_ones(ddp_comm *over) {
    float one = 1;
    require_ok(ddp_allreduce(over, &one, &one, 1, DDP_FLOAT32, DDP_SUM, NULL, NULL));
    require_value(one, (float)ddp_comm_size(over));
}

static void measure_communicators(size_t count) {
    static ddp_comm *derived[MOST_COMMUNICATORS];
    if (count > MOST_COMMUNICATORS) exit(2);
    double start = start_together();
    for (size_t i = 0; i < count; i++) require_ok(ddp_comm_split(comm, 0, 0, &derived[i]));
    report("split", since(start), DDP_MAX);
    start = start_together();
    for (size_t i = 0; i < count * STEPS; i++) sum_ones(derived[i % count]);
    report("allreduce_on_each", since(start) / STEPS, DDP_MAX);
    start = start_together();
    for (size_t i = 0; i < count; i++) require_ok(ddp_comm_destroy(derived[i]));
    report("destroy", since(start), DDP_MAX);
}

int main(int argc, char **argv) {
    double start = seconds_on(CLOCK_MONOTONIC);
    double cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
    require_ok(ddp_comm_create(NULL, &comm));
    sum_ones(comm);
    double joined = since(start);
    cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu;
    const char *what = argc > 1 ? argv[1] : "";
    size_t amount = argc > 2 ? strtoull(argv[2], NULL, 10) : 0;
    if (strcmp(what, "tensors") == 0) {
        measure_sets((int32_t)amount, SMALL_TENSOR);
    } else if (strcmp(what, "bytes") == 0) {
        measure_sets((int32_t)(amount / LARGE_TENSOR / sizeof(float)), LARGE_TENSOR);
    } else if (strcmp(what, "communicators") == 0) {
        measure_communicators(amount);
    } else {
        report("join", joined, DDP_MAX);
        report("cpu_per_rank", cpu, DDP_AVG);
        report("cpu_of_rank_0", ddp_comm_rank(comm) == 0 ? cpu : 0, DDP_MAX);
    }
    require_ok(ddp_barrier(comm, NULL, NULL));
    require_ok(ddp_comm_destroy(comm));
    return 0;
}
