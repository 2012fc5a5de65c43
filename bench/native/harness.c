/* A rank that times what bench/job.py orders, and sleeps in between.
 *
 * Usage: PROGRAM VARIANT SOCKET RANKS CPU0,CPU1. Two ranks get a CPU each, and more share both.
 * An order is "COLLECTIVE DTYPE BYTES SECONDS PAUSE", the last being the seconds between calls.
 * Rank 0 answers it with one of these lines:
 *
 *     timed PEAK_BYTES [MICROSECONDS DISTANCE_BEFORE DISTANCE_AFTER]...   for each burst of calls
 *     refused REASON
 *     wrong
 */
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

#include "distance.h"
#include "team.h"
#include "workload.h"

enum { BURSTS = 3, MOST_CALLS = 4096, LINE = 256 };

typedef struct {
    int64_t start, end;
} interval;

static collective_call call;
static bool was_wrong;
static double bytes_at_start, pause_seconds;

static int rank_from_launcher(void) {
    static const char *const names[] = {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const char *text = getenv(names[i]);
        if (text) return (int)strtol(text, NULL, 10);
    }
    team_fail("start the ranks with a launcher");
}

static void pin(const char *cpu_pair, bool to_both) {
    char *rest = NULL;
    long first = strtol(cpu_pair, &rest, 10), second = strtol(rest + (*rest == ','), NULL, 10);
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    if (to_both || team.rank == 0) CPU_SET(first, &cpus);
    if (to_both || team.rank == 1) CPU_SET(second, &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus) != 0) team_fail("cannot pin to the CPU");
}

static int connect_to(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) != 0)
        team_fail("cannot connect for orders");
    dprintf(fd, "%d\n", team.rank);
    return fd;
}

/* It comes when all ranks have connected. */
static int receive_memory(int socket_fd) {
    char byte;
    int fd;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)];
    struct iovec data = {&byte, 1};
    struct msghdr message = {.msg_iov = &data,
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    if (recvmsg(socket_fd, &message, MSG_CMSG_CLOEXEC) != 1 || !CMSG_FIRSTHDR(&message))
        team_fail("got no shared memory");
    memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof fd);
    return fd;
}

static int64_t nanoseconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static double status_bytes(const char *key) {
    FILE *status = fopen("/proc/self/status", "re");
    if (!status) team_fail("cannot read /proc/self/status");
    char line[LINE];
    double kib = 0;
    while (fgets(line, sizeof line, status)) {
        if (strncmp(line, key, strlen(key)) == 0) kib = strtod(line + strlen(key), NULL);
    }
    fclose(status);
    return kib * 1024;
}

static void forget_peak(void) {
    FILE *references = fopen("/proc/self/clear_refs", "we");
    if (!references) return; /* the peak is then that of all orders so far */
    fputs("5", references);
    fclose(references);
}

static double greatest_of_ranks(double own) {
    double all[MOST_RANKS];
    team_allgather(&own, all, sizeof own);
    for (int rank = 0; rank < team.ranks; rank++) own = all[rank] > own ? all[rank] : own;
    return own;
}

/* Returns whether the deadline has passed, the same on every rank. */
static bool time_call(interval *took, int64_t deadline) {
    static size_t turn;
    workload_write(&call, ++turn);
    int64_t resume = nanoseconds_now() + (int64_t)(pause_seconds * 1e9);
    while (nanoseconds_now() < resume) relax();
    team_meet();
    took->start = nanoseconds_now();
    contender_run(&call);
    took->end = nanoseconds_now();
    bool is_last = greatest_of_ranks(took->end >= deadline) != 0;
    was_wrong |= !workload_is_right(&call, turn);
    return is_last;
}

/* The slowest rank's time. Ranks that share a CPU cannot start together, so for them it runs from
 * the first one's start to the last one's end. */
static double microseconds_of(const interval *all, size_t calls, size_t which) {
    int64_t longest = 0, first = INT64_MAX, last = 0;
    for (int rank = 0; rank < team.ranks; rank++) {
        interval took = all[rank * calls + which];
        if (took.end - took.start > longest) longest = took.end - took.start;
        if (took.start < first) first = took.start;
        if (took.end > last) last = took.end;
    }
    return (double)(team.is_crowded ? last - first : longest) / 1e3;
}

static int compare_times(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* The median of at least one call. */
static double time_burst(double seconds) {
    static interval own[MOST_CALLS], all[MOST_RANKS * MOST_CALLS];
    static double times[MOST_CALLS];
    int64_t deadline = nanoseconds_now() + (int64_t)(seconds * 1e9);
    size_t calls = 1;
    while (!time_call(&own[calls - 1], deadline) && calls < MOST_CALLS) calls++;
    team_allgather(own, all, calls * sizeof *own);
    for (size_t i = 0; i < calls; i++) times[i] = microseconds_of(all, calls, i);
    qsort(times, calls, sizeof *times, compare_times);
    return (times[(calls - 1) / 2] + times[calls / 2]) / 2;
}

static void measure(double seconds, char *answer) {
    forget_peak();
    const char *refusal = contender_prepare(&call);
    if (refusal) {
        snprintf(answer, LINE, "refused %s", refusal);
        return;
    }
    was_wrong = false;
    double share = seconds / (BURSTS + 1), times[BURSTS], distances[BURSTS + 1];
    time_burst(share); /* to warm up */
    distances[0] = team_distance();
    for (int burst = 0; burst < BURSTS; burst++) {
        times[burst] = time_burst(share);
        distances[burst + 1] = team_distance();
    }
    double buffers = (double)(call.in_bytes + call.out_bytes);
    double peak = greatest_of_ranks(status_bytes("VmHWM:") - bytes_at_start - buffers);
    contender_release(&call);
    int length = snprintf(answer, LINE, "timed %.0f", peak);
    for (int burst = 0; burst < BURSTS; burst++) {
        length += snprintf(answer + length, LINE - length, " %.4f %.1f %.1f", times[burst],
                           distances[burst], distances[burst + 1]);
    }
    if (greatest_of_ranks(was_wrong) != 0) snprintf(answer, LINE, "wrong");
}

/* Up to the end of a first allreduce, since some libraries connect only then. */
static double seconds_to_join(const char *variant) {
    int64_t start = nanoseconds_now();
    contender_open(variant);
    workload_describe(&call, "allreduce", "float32", 8);
    if (!contender_prepare(&call)) {
        workload_write(&call, 0);
        contender_run(&call);
        team_meet();
        if (!workload_is_right(&call, 0)) team_fail("the first result is wrong");
        contender_release(&call);
    }
    return greatest_of_ranks((double)(nanoseconds_now() - start) / 1e9);
}

static void follow_orders(int socket_fd) {
    FILE *orders = fdopen(socket_fd, "r");
    if (!orders) team_fail("out of memory");
    char order[LINE], answer[LINE];
    while (fgets(order, sizeof order, orders)) {
        char *rest = order, *name = strsep(&rest, " "), *dtype = strsep(&rest, " ");
        if (!rest) team_fail("bad order");
        workload_describe(&call, name, dtype, strtoull(rest, &rest, 10));
        double seconds = strtod(rest, &rest);
        pause_seconds = strtod(rest, NULL);
        measure(seconds, answer);
        team_meet();
        if (team.rank == 0) dprintf(socket_fd, "%s\n", answer);
    }
    fclose(orders);
}

int main(int argc, char **argv) {
    if (argc != 5) team_fail("usage: VARIANT SOCKET RANKS CPU0,CPU1");
    team.rank = rank_from_launcher();
    team.ranks = (int)strtol(argv[3], NULL, 10);
    team.is_crowded = team.ranks > 2;
    if (team.ranks < 2 || team.ranks > MOST_RANKS) team_fail("bad number of ranks");
    /* The threads that a "free" variant starts may use both CPUs. */
    pin(argv[4], team.is_crowded || strcmp(argv[1], "free") == 0);
    int socket_fd = connect_to(argv[2]);
    team_open(receive_memory(socket_fd));
    bytes_at_start = status_bytes("VmRSS:");
    double seconds = seconds_to_join(argv[1]);
    pin(argv[4], team.is_crowded);
    if (team.rank == 0) dprintf(socket_fd, "joined %.6f\n", seconds);
    follow_orders(socket_fd);
    contender_close();
    return 0;
}
