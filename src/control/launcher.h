/* What the launcher's variables say: this rank, the size, and which job this is. */
#ifndef DDP_CONTROL_LAUNCHER_H
#define DDP_CONTROL_LAUNCHER_H

#include <stdbool.h>

#include "ddp_abi.h"

typedef struct launcher launcher;

typedef struct launch {
    const launcher *by; /* null if there is no launcher: rank 0 of 1 */
    int32_t rank;
    int32_t size;
} launch;

typedef struct job_identity {
    uint64_t hash;    /* equal on all ranks of one start of one job */
    bool distinctive; /* false if another job could well have the same, as with a default port */
    char shown[128];  /* for messages, such as "MASTER_PORT=29500" */
} job_identity;

/* Reads the innermost launcher's variables. */
ddp_status launcher_read(launch *found);

/* Fails with DDP_ERROR_UNSUPPORTED if the variables show that the job spans hosts. */
ddp_status launcher_require_one_host(const launch *found);

/* Likewise for ranks started by hand, if MASTER_ADDR is another host's IP address. */
ddp_status launcher_require_master_here(const launch *found, int32_t size);

/* `job_name` is LIBDDP_JOB. If `required`, fails unless some variable names the job. */
ddp_status launcher_identify(const launch *found, const char *job_name, bool required,
                             job_identity *identity);

#endif
