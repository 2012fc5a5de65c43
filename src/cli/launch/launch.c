#include "launch/launch.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launch/keeper.h"
#include "launch/witness.h"
#include "messages.h"

static sigset_t signals_to_watch(void) {
    static const int forwarded[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t watched;
    sigemptyset(&watched);
    sigaddset(&watched, SIGCHLD);
    for (size_t i = 0; i < sizeof forwarded / sizeof *forwarded; i++) {
        struct sigaction action;
        sigaction(forwarded[i], NULL, &action);
        /* What nohup ignores stays ignored. */
        if (action.sa_handler != SIG_IGN) sigaddset(&watched, forwarded[i]);
    }
    return watched;
}

/* Returns the keeper's wait status, and collects the signals that arrived in `received`. */
static int relay_signals(pid_t keeper_pid, int keeper_fd, const witness *bystander,
                         const sigset_t *watched, sigset_t *received) {
    for (;;) {
        int status = 0;
        if (waitpid(keeper_pid, &status, WNOHANG) == keeper_pid) return status;
        int number = sigwaitinfo(watched, NULL);
        if (number < 0 || number == SIGCHLD) continue;
        sigaddset(received, number);
        signal_notice notice = {number, witness_also_got(bystander, number)};
        send(keeper_fd, &notice, sizeof notice, MSG_NOSIGNAL | MSG_DONTWAIT);
    }
}

/* A shell script stops at Ctrl-C only if its command died of the signal. */
static void die_if_signal_ended_job(int code, const sigset_t *received) {
    int number = code - EXIT_SIGNAL_BASE;
    if (number <= 0 || number == SIGQUIT) return; /* SIGQUIT would dump a useless core */
    if (sigismember(received, number) == 1) raise(number);
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    sigprocmask(SIG_UNBLOCK, &only, NULL);
}

int launch(const launch_plan *plan) {
    sigset_t watched = signals_to_watch(), original_mask;
    signal(SIGCHLD, SIG_DFL); /* if our parent ignored it, exit codes would be lost */
    sigprocmask(SIG_BLOCK, &watched, &original_mask);
    witness bystander = witness_start();

    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
        give_up("cannot make a socket: %s.", strerror(errno));
    }
    pid_t keeper_pid = fork();
    if (keeper_pid < 0) give_up("cannot start a process: %s.", strerror(errno));
    if (keeper_pid == 0) {
        close(ends[0]);
        close(bystander.fd);
        _exit(keeper_run(plan, ends[1], &original_mask));
    }
    close(ends[1]);

    sigset_t received;
    sigemptyset(&received);
    int status = relay_signals(keeper_pid, ends[0], &bystander, &watched, &received);
    close(ends[0]);
    witness_stop(&bystander);
    if (WIFSIGNALED(status)) {
        complain("the process that kept the ranks (pid %d) was killed, and they with it.",
                 keeper_pid);
        return EXIT_SIGNAL_BASE + WTERMSIG(status);
    }
    die_if_signal_ended_job(WEXITSTATUS(status), &received);
    return WEXITSTATUS(status);
}
