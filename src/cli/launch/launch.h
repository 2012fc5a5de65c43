/* Runs a job's ranks on this host.
 *
 *     ddp                  takes signals, and ends as the job did       (launch.c)
 *     |- signal-witness    sees signals sent to the whole process group (witness.c)
 *     |- node-liaison      talks to the job's other nodes, if any       (liaison.c)
 *     `- rank-keeper       starts, watches and stops the ranks          (keeper.c)
 *        |- servers        if any are asked for                      (servers.c)
 *        `- ranks
 *
 * The ranks stay in ddp's process group, so a terminal treats the job as one program. The keeper
 * leaves that group and adopts orphans, so it can clean up even after SIGKILL. Each restart has a
 * new keeper and liaison. */
#ifndef DDP_CLI_LAUNCH_H
#define DDP_CLI_LAUNCH_H

#include <stdbool.h>

#include "nodes.h"

enum { LAUNCH_MOST_RANKS = 4096, LAUNCH_MOST_SERVERS = 256 };

/* As in a shell. */
enum { EXIT_NOT_RUNNABLE = 126, EXIT_NOT_FOUND = 127, EXIT_SIGNAL_BASE = 128 };

typedef struct launch_plan {
    char **command; /* null-terminated */
    int ranks;      /* on this node */
    int servers;    /* likewise */
    node_choice nodes;
    int max_restarts;
    int port;         /* 0: a free one */
    bool keeps_going; /* after a rank fails or a node is lost */
    bool tag;
    bool pin;
    double grace;
    double kill_after;
} launch_plan;

/* Returns the exit code, or dies of the signal that this process got and that ended the job. */
int launch(const launch_plan *plan);

#endif
