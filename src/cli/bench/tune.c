/* A threshold is read when a communicator is created, so each candidate gets one of its own. */
#include "bench/tune.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/measure.h"
#include "bench/workload.h"
#include "messages.h"

enum { KIB = 1 << 10, MIB = 1 << 20, ROUNDS = 3, MOST_POINTS = 12 };

typedef struct {
    const char *variable;
    size_t first, last; /* the candidates double from the one to the other */
    bool is_between_hosts;
    /* The size that every candidate is timed at; or 0 for a limit, which is timed at its own size
     * on both of its sides. */
    size_t fixed_bytes;
} threshold;

static const threshold thresholds[] = {
    {"LIBDDP_INLINE_BYTES", 256, 16 * KIB, false, 0},
    {"LIBDDP_PIECE_BYTES", 64 * KIB, 2 * MIB, true, 16 * MIB},
    {"LIBDDP_LATENCY_BYTES", 4 * KIB, MIB, true, 0},
};
enum { THRESHOLDS = sizeof thresholds / sizeof *thresholds };

static void set_bytes(const char *variable, size_t bytes) {
    char text[24];
    snprintf(text, sizeof text, "%zu", bytes);
    if (setenv(variable, text, 1) != 0) give_up("cannot set %s: %s.", variable, strerror(errno));
}

static int count_points(const threshold *sought) {
    int count = 1;
    while (sought->first << count <= sought->last) count++;
    return count;
}

/* Lowers each of `least` to the slowest host's time for that size, if that is less. */
static void time_with(const bench_request *request, const threshold *sought, size_t value,
                      size_t first_bytes, int sizes, double *least) {
    set_bytes(sought->variable, value);
    ddp_comm *job = NULL, *host = NULL;
    require_ok(ddp_comm_create(NULL, &job));
    if (!sought->is_between_hosts)
        require_ok(ddp_comm_split(job, ddp_comm_host(job, ddp_comm_rank(job)), 0, &host));
    for (int i = 0; i < sizes; i++) {
        double seconds = measure(request, host ? host : job, first_bytes << i).median_seconds;
        require_ok(ddp_allreduce(job, &seconds, &seconds, 1, DDP_FLOAT64, DDP_MAX, NULL, NULL));
        if (least[i] == 0 || seconds < least[i]) least[i] = seconds;
    }
    require_ok(ddp_comm_destroy(host));
    require_ok(ddp_comm_destroy(job));
}

static size_t find_fastest(const bench_request *request, const threshold *sought, bool reports) {
    double seconds[MOST_POINTS] = {0};
    int points = count_points(sought), best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < points; i++)
            time_with(request, sought, sought->first << i, sought->fixed_bytes, 1, &seconds[i]);
    }
    if (reports) printf("%11s %11s\n", "value", "us");
    for (int i = 0; i < points; i++) {
        if (reports) printf("%11zu %11.2f\n", sought->first << i, seconds[i] * 1e6);
        if (seconds[i] < seconds[best]) best = i;
    }
    return sought->first << best;
}

/* The limit with the least product of times over all sizes, so that one odd size does not decide.
 */
static size_t find_limit(const bench_request *request, const threshold *sought, bool reports) {
    double within[MOST_POINTS] = {0}, beyond[MOST_POINTS] = {0};
    int points = count_points(sought);
    for (int round = 0; round < ROUNDS; round++) {
        time_with(request, sought, sought->last, sought->first, points, within);
        time_with(request, sought, sought->first / 2, sought->first, points, beyond);
    }
    if (reports) printf("%11s %11s %11s\n", "bytes", "us within", "us beyond");
    size_t best = sought->first / 2;
    double product = 1, least = 1;
    for (int i = 0; i < points; i++) {
        if (reports)
            printf("%11zu %11.2f %11.2f\n", sought->first << i, within[i] * 1e6, beyond[i] * 1e6);
        product *= within[i] / beyond[i];
        if (product >= least) continue;
        least = product;
        best = sought->first << i;
    }
    return best;
}

static void save(const char *path, int ranks, int hosts, const size_t *found) {
    FILE *file = fopen(path, "w");
    bool is_saved = file && fprintf(file, "# From ddp bench --tune, on %d ranks and %d host%s.\n",
                                    ranks, hosts, hosts == 1 ? "" : "s") > 0;
    for (int i = 0; is_saved && i < THRESHOLDS; i++) {
        if (found[i])
            is_saved = fprintf(file, "export %s=%zu\n", thresholds[i].variable, found[i]) > 0;
    }
    if ((file && fclose(file) != 0) || !is_saved)
        give_up("cannot write %s: %s. Set the values above by hand.", path, strerror(errno));
    show("Saved. To use them, source %s in the shell that starts the job.", path);
}

void tune(const bench_request *request, const char *path) {
    unsetenv("LIBDDP_ALGORITHM"); /* which would overrule the limit between hosts */
    ddp_comm *job = NULL;
    require_ok(ddp_comm_create(NULL, &job));
    int ranks = ddp_comm_size(job), hosts = count_hosts(job);
    bool reports = ddp_comm_rank(job) == 0;
    require_ok(ddp_comm_destroy(job));
    if (ranks < 2) usage_error("--tune needs the ranks of a job, two or more. Add -n 2.");

    size_t found[THRESHOLDS] = {0};
    for (int i = 0; i < THRESHOLDS; i++) {
        const threshold *sought = &thresholds[i];
        if (sought->is_between_hosts ? hosts == 1 : hosts == ranks) continue;
        found[i] = (sought->fixed_bytes ? find_fastest : find_limit)(request, sought, reports);
        set_bytes(sought->variable, found[i]);
        if (reports) show("%s=%zu", sought->variable, found[i]);
    }
    if (reports) save(path, ranks, hosts, found);
}
