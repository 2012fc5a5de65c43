/* Which rank's failure ended the job, and how that is told. */
#ifndef DDP_CLI_OUTCOME_H
#define DDP_CLI_OUTCOME_H

#include <stdbool.h>
#include <sys/types.h>

typedef struct rank_record {
    int rank;         /* in the whole job */
    pid_t pid;        /* 0 if it never started */
    int end_order;    /* 1 for the first rank to end; 0 until it has */
    int status;       /* from waitpid */
    int stopped_with; /* the last signal with which the keeper stopped it, or 0 */
    bool is_victim;   /* it reported that another rank made its communicator fail */
} rank_record;

/* A failing rank leaves its communicator before it exits, so its victims may well exit first. They
 * say so by sending their RANK, as text, to the abstract datagram socket "libddp-run-JOB".
 * Returns that socket, or -1, which leaves only the order of exits to go by. */
int victim_reports_open(const char *job_name);
void victim_reports_read(int fd, rank_record *ranks, int count);

/* Complains that a process has ended, and returns its exit code. `role` is such as "rank". */
int outcome_report_end(const char *role, const rank_record *record);

/* Complains of any failure and returns the job's exit code. `stop_signal` is what ddp got, or 0. */
int outcome_report(const rank_record *ranks, int count, int stop_signal);

#endif
