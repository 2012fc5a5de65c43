/* The ranks' parent: starts them, stops them when one fails, and outlives all their offspring. */
#ifndef DDP_CLI_KEEPER_H
#define DDP_CLI_KEEPER_H

#include <signal.h>

#include "launch/launch.h"

typedef struct signal_notice {
    int number;
    int reached_group; /* nonzero: the ranks in ddp's process group have it already */
} signal_notice;

/* Takes over a forked process and returns the job's exit code. `notices` delivers signal_notice
 * records, and its end means that ddp was killed. To have the job restarted, the keeper writes the
 * next generation there, as an int. `nodes` leads to the liaison, or is -1. The ranks start with
 * `rank_mask`. */
int keeper_run(const launch_plan *plan, int generation, int notices, int nodes,
               const sigset_t *rank_mask);

#endif
