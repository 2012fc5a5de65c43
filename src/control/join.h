/* Joining: the ranks find each other, and each gets a descriptor of every other's memory. */
#ifndef DDP_CONTROL_JOIN_H
#define DDP_CONTROL_JOIN_H

#include "base/settings.h"
#include "ddp_abi.h"

enum { HOST_NAME_CAPACITY = 68 };

typedef struct job_member {
    int32_t pid;
    char host[HOST_NAME_CAPACITY]; /* terminated and printable */
    int memory_fd;                 /* close-on-exec; -1 for this rank itself */
} job_member;

typedef struct job {
    int32_t rank;
    int32_t size;
    job_member *members; /* by rank, from malloc; the caller frees it and closes the descriptors */
} job;

/* Collective. `options` and its store are full-sized copies whose fields are not yet checked. The
 * deadline is config->timeout, into which the caller has merged the option.
 *
 * `memory_fd` stays the caller's. No copy of it is made in this process, not even in passing:
 * closing one would drop the record lock that shows this rank to be alive.
 *
 * No socket is left open, and after a failure nothing else is. */
ddp_status job_join(const ddp_comm_options *options, const settings *config, int memory_fd,
                    job *joined);

#endif
