#include "team.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "contender.h"
#include "distance.h"

enum { NOTE_BYTES = 128 << 10, BOARD_BYTES = 2 << 20, SPINS_BEFORE_YIELD = 2000 };

typedef struct {
    _Alignas(128) atomic_ulong ball;
    _Alignas(128) atomic_uint arrivals, departures;
    struct {
        _Alignas(128) atomic_ulong meetings;
        _Alignas(128) char note[NOTE_BYTES];
    } of[MOST_RANKS];
} shared_board;
_Static_assert(sizeof(shared_board) <= BOARD_BYTES, "team_map starts after the board");

team_facts team;
static shared_board *board;
static int file;

void team_fail(const char *message) {
    fprintf(stderr, "rank %d: %s\n", team.rank, message);
    _Exit(1);
}

static void *map_at(size_t bytes, off_t offset) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
    if (memory == MAP_FAILED) team_fail("cannot map shared memory");
    return memory;
}

void team_open(int memory_fd) {
    file = memory_fd;
    board = map_at(BOARD_BYTES, 0);
}

/* A rank that spun would take the CPU from those that are still being timed. */
static void meet_asleep(void) {
    unsigned before = atomic_load(&board->departures);
    if (atomic_fetch_add(&board->arrivals, 1) + 1 == (unsigned)team.ranks) {
        atomic_store(&board->arrivals, 0);
        atomic_fetch_add(&board->departures, 1);
        syscall(SYS_futex, &board->departures, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
    while (atomic_load(&board->departures) == before)
        syscall(SYS_futex, &board->departures, FUTEX_WAIT, before, NULL, NULL, 0);
}

static void meet_spinning(void) {
    static unsigned long meetings;
    atomic_store_explicit(&board->of[team.rank].meetings, ++meetings, memory_order_release);
    atomic_ulong *other = &board->of[1 - team.rank].meetings;
    for (long spins = 0; atomic_load_explicit(other, memory_order_acquire) < meetings; spins++) {
        (spins < SPINS_BEFORE_YIELD) ? relax() : (void)sched_yield(); /* to a contender's threads */
    }
}

void team_meet(void) { (team.is_crowded ? meet_asleep : meet_spinning)(); }

void team_allgather(const void *own, void *all, size_t bytes) {
    if (bytes > NOTE_BYTES) team_fail("too much to exchange");
    memcpy(board->of[team.rank].note, own, bytes);
    team_meet();
    for (int rank = 0; rank < team.ranks; rank++)
        memcpy((char *)all + rank * bytes, board->of[rank].note, bytes);
    team_meet();
}

double team_distance(void) {
    return team.is_crowded ? 0 : measure_distance(&board->ball, team.rank);
}

void *team_map(size_t bytes) { return map_at(bytes, BOARD_BYTES); }

void team_unmap(void *memory, size_t bytes) {
    team_meet();
    if (team.rank == 0) madvise(memory, bytes, MADV_REMOVE);
    munmap(memory, bytes);
    team_meet();
}
