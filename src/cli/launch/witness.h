/* A signal does not say whether it went to this process or to its whole group, ranks included.
 * An idle process in the same group can tell: it gets only the second kind. */
#ifndef DDP_CLI_WITNESS_H
#define DDP_CLI_WITNESS_H

#include <stdbool.h>
#include <sys/types.h>

typedef struct witness {
    pid_t pid;
    int fd;
} witness;

/* The signals in question must already be blocked. */
witness witness_start(void);

/* Call once for each signal taken. Repeats within a moment are merged into it. */
bool witness_also_got(const witness *bystander, int number);

void witness_stop(const witness *bystander);

#endif
