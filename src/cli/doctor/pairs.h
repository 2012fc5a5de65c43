/* Tests the path between each pair of hosts, from their first ranks. Every pair has a communicator
 * of its own, so that one that fails takes no other with it. */
#ifndef DDP_CLI_PAIRS_H
#define DDP_CLI_PAIRS_H

#include "ddp_abi.h"

enum { PATH_UNKNOWN, PATH_CLOSED, PATH_LOSES_LARGE, PATH_CORRUPTS, PATH_WORKS };

typedef struct path_result {
    int32_t verdict;
    float microseconds;         /* for a round trip */
    float megabytes_per_second; /* each way at once */
    char error[256];            /* the library's, if it gave one */
} path_result;

typedef struct host_facts {
    char name[68];
    int32_t has_shared_memory; /* that gave the right sum */
} host_facts;

typedef struct pair {
    ddp_comm *world;
    const host_facts *ours;
    int32_t ranks[2]; /* in the world, the lower first; equal for this host's own entry */
    ddp_comm *comm;   /* null unless the path works */
    host_facts theirs;
    path_result result;
} pair;

/* Takes an entry for each host, filled up to `ranks`. `patient` must outlast a pair that fails. */
void pairs_test(pair *pairs, int hosts, int own_host, const ddp_call_options *patient);

#endif
