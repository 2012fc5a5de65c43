#ifndef DDP_CLI_CPUS_H
#define DDP_CLI_CPUS_H

#include <stdbool.h>

/* How many CPUs this process can keep busy, given its affinity mask and its cgroups' quotas. */
int cpus_usable(void);

/* Narrows this process's affinity mask to one rank's share of it. Sets errno on failure. */
bool cpus_pin(int rank, int ranks);

#endif
