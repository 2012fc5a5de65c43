/* The `ddp serve` processes that run beside a node's ranks, for as long as those do. */
#ifndef DDP_CLI_SERVERS_H
#define DDP_CLI_SERVERS_H

#include <signal.h>

#include "launch/outcome.h"
#include "launch/roster.h"

/* Starts zeroed. */
typedef struct server_crew {
    int count;
    pid_t *pids;        /* 0 for one that has ended */
    rank_record failed; /* the first to end early, by its number; its pid is 0 if none has */
} server_crew;

/* Starts them, and adds them to LIBDDP_SERVERS. Returns 0, or the exit code after one complaint. */
int servers_start(server_crew *crew, const launch_plan *plan, const roster *roll,
                  const sigset_t *mask);

/* For a process that has ended before the job: true if it was a server. */
bool servers_blame(server_crew *crew, pid_t pid, int status);

/* For any process that has been reaped. */
void servers_forget(server_crew *crew, pid_t pid);

/* Kills and reaps them: they keep nothing that outlives their workers. False if there are none. */
bool servers_stop(server_crew *crew);

/* Complains of one that failed, and then returns its exit code in place of the ranks'. */
int servers_report(const server_crew *crew, int code);

#endif
