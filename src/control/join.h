/* Joining: the ranks find each other. Each gets a descriptor of the memory of every rank on its
 * host, and the network address of every other. */
#ifndef DDP_CONTROL_JOIN_H
#define DDP_CONTROL_JOIN_H

#include <stdbool.h>

#include "base/settings.h"
#include "ddp_abi.h"

enum { HOST_NAME_CAPACITY = 68, NETWORK_ADDRESS_CAPACITY = 3072 };

typedef struct job_member {
    int32_t pid;
    char host[HOST_NAME_CAPACITY]; /* terminated and printable */
    /* The lowest rank that shares memory with it. Equal names do not make one host. */
    int32_t host_id;
    int memory_fd; /* close-on-exec; -1 for this rank itself, and for ranks on other hosts */
    void *address; /* from malloc; NULL in a job on one host */
    size_t address_bytes;
} job_member;

typedef struct job {
    int32_t rank;
    int32_t size;
    job_member *members; /* by rank */
} job;

/* Where joining found that this rank can reach the other hosts. */
typedef struct network_choice {
    char interfaces[128];   /* such as "eth0", or several with commas between */
    bool is_ipv6, uses_ucx; /* the same on all ranks */
    bool is_one_machine;
} network_choice;

/* Called at most once, and only in a job that spans hosts. A failure, with the thread's message,
 * reaches every rank. The address has at most NETWORK_ADDRESS_CAPACITY bytes, and is copied. */
typedef struct network_opener {
    ddp_status (*open)(void *user, const network_choice *network, const void **address,
                       size_t *bytes);
    void *user;
    bool has_rdma; /* and the UCX to use it */
} network_opener;

/* Collective. `options` and its store are full-sized copies whose fields are not yet checked. The
 * deadline is config->timeout, into which the caller has merged the option.
 *
 * `memory_fd` stays the caller's. No copy of it is made in this process, not even in passing:
 * closing one would drop the record lock that shows this rank to be alive.
 *
 * No socket is left open, and after a failure nothing else is. */
ddp_status job_join(const ddp_comm_options *options, const settings *config, int memory_fd,
                    const network_opener *opener, job *joined);

/* Frees the members, whose descriptors the caller closes. Accepts a zeroed job. */
void job_free(job *self);

#endif
