/* What the launcher's variables say: this rank, the size, and which job this is. */
#ifndef DDP_CONTROL_LAUNCHER_H
#define DDP_CONTROL_LAUNCHER_H

#include <stdbool.h>

#include "ddp_abi.h"

typedef struct launcher launcher;

typedef enum job_spread { SPREAD_UNKNOWN, SPREAD_ONE_HOST, SPREAD_HOSTS } job_spread;

typedef struct launch {
    const launcher *by; /* null if there is no launcher: rank 0 of 1 */
    int32_t rank;
    int32_t size;
    job_spread spread;
    const char *evidence; /* the variable that shows several hosts */
    bool is_slurm_step;   /* and its tasks are the ranks */
    bool has_agent_store;
} launch;

typedef struct job_identity {
    uint64_t hash;    /* equal on all ranks of one start of one job */
    bool distinctive; /* false if another job could well have the same, as with a default port */
    char shown[128];  /* for messages, such as "MASTER_PORT=29500" */
} job_identity;

/* Reads the innermost launcher's variables. */
ddp_status launcher_read(launch *found);

/* Fills in what the variables show of the job's hosts. */
ddp_status launcher_read_spread(launch *found);

/* `job_name` is LIBDDP_JOB. If `required`, fails unless some variable names the job. */
ddp_status launcher_identify(const launch *found, const char *job_name, bool required,
                             job_identity *identity);

#endif
