/* The variables that ranks inherit. Each function changes this process's own environment. */
#ifndef DDP_CLI_ENVIRONMENT_H
#define DDP_CLI_ENVIRONMENT_H

#include "launch/roster.h"

void environment_set_for_job(const launch_plan *plan, const roster *roll);
void environment_set_for_rank(int rank, int local_rank);
void environment_set_for_liaison(void);

#endif
