/* Starts one of the launcher's own processes. */
#ifndef DDP_CLI_LAUNCH_FORK_H
#define DDP_CLI_LAUNCH_FORK_H

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "messages.h"

/* As fork, but gives up if it cannot. ends[0] is for the parent, and ends[1] for the child, in
 * which the other is closed. */
static inline pid_t fork_with_socket(int ends[2]) {
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
        give_up("cannot make a socket: %s.", strerror(errno));
    }
    pid_t pid = fork();
    if (pid < 0) give_up("cannot start a process: %s.", strerror(errno));
    if (pid == 0) close(ends[0]);
    return pid;
}

#endif
