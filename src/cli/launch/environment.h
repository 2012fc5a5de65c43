/* The variables that ranks inherit. Both functions change this process's own environment. */
#ifndef DDP_CLI_ENVIRONMENT_H
#define DDP_CLI_ENVIRONMENT_H

#include "launch/launch.h"

/* Returns the job's random name, which lives for ever. */
const char *environment_set_for_job(const launch_plan *plan);

void environment_set_for_rank(int rank);

#endif
