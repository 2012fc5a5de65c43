#include "launch/witness.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "launch/fork.h"

static bool take_pending(int number) {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    return sigtimedwait(&only, NULL, &(struct timespec){0}) == number;
}

/* Whoever signals "ddp" by name or command line misses the ranks, so must miss the witness too. */
static void drop_name(void) {
    prctl(PR_SET_NAME, "signal-witness");
    int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    char start[4096];
    ssize_t length = read(fd, start, sizeof start);
    close(fd);
    /* Under an emulator or an explicit loader, the file shows more than our own arguments. */
    if (length > 0 && strncmp(start, program_invocation_name, (size_t)length) == 0) {
        memset(program_invocation_name, 0, (size_t)length);
    }
}

_Noreturn static void answer_questions(int fd) {
    drop_name();
    int number = 0;
    while (recv(fd, &number, sizeof number, 0) == sizeof number) {
        bool got = take_pending(number);
        send(fd, &got, sizeof got, MSG_NOSIGNAL);
    }
    _exit(0);
}

witness witness_start(void) {
    int ends[2];
    pid_t pid = fork_with_socket(ends);
    if (pid == 0) answer_questions(ends[1]);
    close(ends[1]);
    return (witness){.pid = pid, .fd = ends[0]};
}

bool witness_also_got(const witness *bystander, int number) {
    /* timeout(1) signals its child and then the group; Slurm and systemd go pid by pid. */
    nanosleep(&(struct timespec){.tv_nsec = 50L * 1000 * 1000}, NULL);
    kill(bystander->pid, SIGCONT); /* a stopped witness would never answer */
    bool got = false;
    if (send(bystander->fd, &number, sizeof number, MSG_NOSIGNAL) == sizeof number) {
        recv(bystander->fd, &got, sizeof got, 0);
    }
    take_pending(number);
    return got;
}

void witness_stop(const witness *bystander) {
    close(bystander->fd);
    kill(bystander->pid, SIGKILL);
    waitpid(bystander->pid, NULL, 0);
}
