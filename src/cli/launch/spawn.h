#ifndef DDP_CLI_SPAWN_H
#define DDP_CLI_SPAWN_H

#include <signal.h>
#include <sys/types.h>

#include "launch/launch.h"
#include "launch/tagged_output.h"

/* Starts a rank, numbered within this node, that dies with this process. `output` may be null.
 * Returns 0 and sets *pid, or complains and returns an exit code. */
int spawn_rank(const launch_plan *plan, int rank, tagged_output *output, const sigset_t *mask,
               pid_t *pid);

/* Likewise for a server, whose command is the plan's, and which gets no input. */
int spawn_server(const launch_plan *plan, int number, const sigset_t *mask, pid_t *pid);

#endif
