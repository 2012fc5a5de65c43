/* What /proc shows of the processes that started this one. */
#ifndef DDP_CONTROL_ANCESTRY_H
#define DDP_CONTROL_ANCESTRY_H

#include <stdbool.h>
#include <sys/types.h>

typedef struct ancestor {
    pid_t pid;
    int distance; /* 1 for the parent */
} ancestor;

/* The launcher that gave these variables their values: the nearest ancestor that did not itself
 * start with all of them. The list ends with null. False if /proc does not tell. */
bool ancestry_find_setter(const char *const *variables, ancestor *setter);

/* The parent's pid if it runs the same executable, as with Python's multiprocessing; else 0. */
pid_t ancestry_spawner(void);

#endif
