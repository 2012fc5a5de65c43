/* Usage: PROGRAM VARIANT MEMORY_FILE CPU0,CPU1 CASE:CALLS...
 *
 * The calls are made in bursts. For each, rank 0 prints the case, the slower rank's median in
 * microseconds, and the distance between the two CPUs before and after, in nanoseconds. */
#include "harness.h"

#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "distance.h"

enum { BURSTS = 5, MOST_CALLS = 1 << 16, PAGE = 4096, HUGE_PAGE = 2 << 20 };

typedef struct {
    _Alignas(128) atomic_ulong meetings;
    _Alignas(128) atomic_ulong ball;
    _Alignas(128) double microseconds[MOST_CALLS];
} rank_board;

static rank_board *boards;
static int rank;
static int memory_fd;

void harness_fail(const char *message) {
    fprintf(stderr, "rank %d: %s\n", rank, message);
    exit(1);
}

void harness_meet(void) {
    static unsigned long meetings;
    atomic_store_explicit(&boards[rank].meetings, ++meetings, memory_order_release);
    while (atomic_load_explicit(&boards[1 - rank].meetings, memory_order_acquire) < meetings)
        relax();
}

void *harness_map_shared(size_t bytes) {
    static off_t offset;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, offset);
    if (memory == MAP_FAILED) harness_fail("cannot map shared memory");
    offset += (off_t)((bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE);
    return memory;
}

float *harness_allocate_private(size_t count) {
    void *memory = NULL;
    if (posix_memalign(&memory, PAGE, count * sizeof(float)) != 0) harness_fail("out of memory");
    return memory;
}

void harness_set_one_part(buffer_parts *buffer, float *data, size_t count) {
    buffer->part_count = 1;
    buffer->parts[0].data = data;
    buffer->parts[0].count = count;
}

static int rank_from_launcher(void) {
    static const char *const names[] = {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const char *text = getenv(names[i]);
        if (text && (strcmp(text, "0") == 0 || strcmp(text, "1") == 0)) return *text - '0';
    }
    harness_fail("start two ranks with a launcher");
}

static void pin(const char *cpu_pair) {
    char *rest = NULL;
    long cpu = strtol(cpu_pair, &rest, 10);
    if (rank == 1 && *rest) cpu = strtol(rest + 1, NULL, 10);
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(cpu, &only);
    if (sched_setaffinity(0, sizeof only, &only) != 0) harness_fail("cannot pin to the CPU");
}

static int64_t nanoseconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static double time_call(size_t call) {
    workload_rewrite(call);
    harness_meet();
    int64_t start = nanoseconds_now();
    workload_run();
    int64_t end = nanoseconds_now();
    harness_meet();
    return (double)(end - start) / 1e3;
}

static int compare_times(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median_of_slower_rank(size_t calls) {
    double *slower = boards[0].microseconds;
    for (size_t i = 0; i < calls; i++) {
        if (boards[1].microseconds[i] > slower[i]) slower[i] = boards[1].microseconds[i];
    }
    qsort(slower, calls, sizeof *slower, compare_times);
    return (slower[(calls - 1) / 2] + slower[calls / 2]) / 2;
}

static void measure(const char *name, size_t calls) {
    workload_create(name, rank);
    for (size_t call = 0; call <= calls / 10; call++) time_call(call);
    size_t burst_calls = (calls + BURSTS - 1) / BURSTS, call = 0;
    for (int burst = 0; burst < BURSTS; burst++) {
        double before = measure_distance(&boards[0].ball, rank);
        for (size_t i = 0; i < burst_calls; i++) {
            boards[rank].microseconds[i] = time_call(call++);
        }
        double after = measure_distance(&boards[0].ball, rank);
        if (rank == 0) {
            printf("%s %.4f %.1f %.1f\n", name, median_of_slower_rank(burst_calls), before, after);
        }
    }
    workload_check(call - 1);
    harness_meet();
    workload_destroy();
}

int main(int argc, char **argv) {
    if (argc < 5) harness_fail("usage: VARIANT MEMORY_FILE CPU0,CPU1 CASE:CALLS...");
    rank = rank_from_launcher();
    pin(argv[3]);
    memory_fd = open(argv[2], O_RDWR | O_CLOEXEC);
    if (memory_fd < 0) harness_fail("cannot open the memory file");
    boards = harness_map_shared(RANKS * sizeof *boards);
    contender_open(argv[1], rank);
    for (int i = 4; i < argc; i++) {
        char *colon = strrchr(argv[i], ':');
        size_t calls = colon ? strtoull(colon + 1, NULL, 10) : 0;
        if (calls < 1 || calls > MOST_CALLS) harness_fail("bad CASE:CALLS");
        *colon = '\0';
        measure(argv[i], calls);
    }
    contender_close();
    return 0;
}
