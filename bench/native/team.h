/* The ranks of a job, which meet in shared memory of their own, whatever is being timed. */
#ifndef DDP_BENCH_TEAM_H
#define DDP_BENCH_TEAM_H

#include <stdbool.h>
#include <stddef.h>

typedef struct team_facts {
    int rank, ranks;
    bool is_crowded; /* there are more ranks than CPUs */
} team_facts;

extern team_facts team;

/* The file is sparse, and larger than all that is mapped of it. */
void team_open(int memory_fd);

__attribute__((noreturn)) void team_fail(const char *message);

/* Returns when every rank has called it as often. */
void team_meet(void);

/* Collective: `all` gets each rank's bytes, in rank order. */
void team_allgather(const void *own, void *all, size_t bytes);

/* Collective: nanoseconds that a cache line takes between the ranks' CPUs, or 0 if crowded. */
double team_distance(void);

/* Collective. One such mapping exists at a time. */
void *team_map(size_t bytes);
void team_unmap(void *memory, size_t bytes);

#endif
