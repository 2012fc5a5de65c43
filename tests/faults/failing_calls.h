/* Stands between the library and libc or UCX, and fails one call. */
#ifndef DDP_TESTS_FAULTS_FAILING_CALLS_H
#define DDP_TESTS_FAULTS_FAILING_CALLS_H

#include <stdbool.h>
#include <stdint.h>

enum { MOST_CALL_PATHS = 2000 };

/* Calls are told apart by the chain of functions that led to them, not by their count, which
 * depends on how long a rank has had to wait. */
typedef struct call_paths {
    uint64_t failed[MOST_CALL_PATHS];
    int count;
    const char *last; /* the function that was failed last */
} call_paths;

/* Until disarm, this thread's first call along a new path fails, and its allocations are noted. */
void failing_calls_arm(call_paths *paths);
void failing_calls_disarm(void);

/* The noted allocations that are not freed, and to which no static variable points. */
int failing_calls_count_leaks(void);

#endif
