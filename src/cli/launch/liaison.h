/* Links the launchers of a job on several nodes. Each has a process that joins the others through
 * libddp, with its node's number as its rank, and passes news between its keeper and node 0.
 *
 *     every node                 node 0
 *     READY        --------->
 *                  <---------    START     once all are ready
 *     FAILURE      --------->              if a rank fails
 *                  <---------    FAILURE   the first, to all
 *     END          --------->
 *                  <---------    END       once all have ended
 *
 * If the link fails, the liaison complains and exits. */
#ifndef DDP_CLI_LIAISON_H
#define DDP_CLI_LIAISON_H

#include <sys/types.h>

#include "launch/roster.h"

enum { NEWS_READY = 1, NEWS_START, NEWS_FAILURE, NEWS_END };

typedef struct node_news {
    int32_t kind;
    int32_t node;     /* from node 0: the first that failed, or -1 */
    int32_t code;     /* in END: the exit code of that node, or of the sender */
    int32_t is_final; /* in END: the job must not be restarted */
    roster roll;      /* in READY, the sender's own; in START, the job's */
} node_news;

typedef struct liaison {
    pid_t pid;
    int fd; /* carries node_news; -1 in a job on one node */
} liaison;

liaison liaison_start(const launch_plan *plan);

/* False once the liaison is gone. */
bool liaison_hear(int fd, node_news *news);
void liaison_tell(int fd, const node_news *news);

/* Close `fd` first. */
void liaison_stop(const liaison *link);

#endif
