#include "launch/launch.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launch/fork.h"
#include "launch/keeper.h"
#include "launch/liaison.h"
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

/* Runs the ranks once, and returns the exit code. */
static int run_generation(const launch_plan *plan, const witness *bystander,
                          const sigset_t *watched, const sigset_t *rank_mask, sigset_t *received,
                          int *generation) {
    liaison link = liaison_start(plan);
    int ends[2];
    pid_t keeper_pid = fork_with_socket(ends);
    if (keeper_pid == 0) {
        close(bystander->fd);
        _exit(keeper_run(plan, *generation, ends[1], link.fd, rank_mask));
    }
    if (link.fd >= 0) close(link.fd);

    /* The keeper's end stays open: closing it over unread notices would lose its answer. */
    int status = relay_signals(keeper_pid, ends[0], bystander, watched, received);
    if (recv(ends[0], generation, sizeof *generation, MSG_DONTWAIT) != sizeof *generation) {
        *generation = 0;
    }
    close(ends[0]);
    close(ends[1]);
    liaison_stop(&link);
    if (WIFEXITED(status)) return WEXITSTATUS(status);
    complain("the process that kept the ranks (pid %d) was killed, and they with it.", keeper_pid);
    return EXIT_SIGNAL_BASE + WTERMSIG(status);
}

static bool asks_to_stop(sigset_t signals) {
    sigdelset(&signals, SIGUSR1);
    sigdelset(&signals, SIGUSR2);
    return !sigisemptyset(&signals);
}

int launch(const launch_plan *plan) {
    sigset_t watched = signals_to_watch(), original_mask, received;
    signal(SIGCHLD, SIG_DFL); /* if our parent ignored it, exit codes would be lost */
    sigprocmask(SIG_BLOCK, &watched, &original_mask);
    sigemptyset(&received);
    witness bystander = witness_start();
    int generation = 0, code = 0;
    do {
        code = run_generation(plan, &bystander, &watched, &original_mask, &received, &generation);
    } while (generation > 0 && !asks_to_stop(received));
    witness_stop(&bystander);
    die_if_signal_ended_job(code, &received);
    return code;
}
