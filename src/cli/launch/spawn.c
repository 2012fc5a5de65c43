#include "launch/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launch/cpus.h"
#include "messages.h"

typedef struct {
    int error;
    int is_from_exec;
} start_failure;

/* Here server n counts as rank -1 - n. */
static bool prepare_rank(const launch_plan *plan, int rank, const int streams[2]) {
    if (rank != 0) {
        close(STDIN_FILENO);
        if (open("/dev/null", O_RDONLY) != STDIN_FILENO) return false;
    }
    if (dup2(streams[0], STDOUT_FILENO) < 0 || dup2(streams[1], STDERR_FILENO) < 0) return false;
    return !plan->pin || cpus_pin(rank, plan->ranks);
}

_Noreturn static void become_rank(const launch_plan *plan, int rank, const int streams[2],
                                  const sigset_t *mask, pid_t keeper_pid, int failure_fd) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != keeper_pid) _exit(1);
    start_failure failure = {.is_from_exec = prepare_rank(plan, rank, streams)};
    if (failure.is_from_exec) {
        sigprocmask(SIG_SETMASK, mask, NULL);
        execvp(plan->command[0], plan->command);
    }
    failure.error = errno;
    _exit(write(failure_fd, &failure, sizeof failure) < 0 ? 1 : EXIT_NOT_FOUND);
}

static int explain_exec_failure(const char *program, int error) {
    if (error != ENOENT) {
        complain("cannot run %s: %s.%s", program, strerror(error),
                 error == EACCES ? " It must be an executable file." : "");
        return EXIT_NOT_RUNNABLE;
    }
    bool is_path = strchr(program, '/') != NULL;
    if (access(program, F_OK) != 0) {
        complain("cannot run %s: %s.", program, is_path ? "no such file" : "it is not on PATH");
    } else if (is_path) {
        complain("cannot run %s: the interpreter that it names does not exist.", program);
    } else {
        complain("cannot run %s: it is not on PATH. For the file here, write ./%s.", program,
                 program);
    }
    return EXIT_NOT_FOUND;
}

static int explain_start_failure(int rank, int error) {
    complain("cannot start %s %d: %s.%s", rank < 0 ? "server" : "rank", rank < 0 ? -1 - rank : rank,
             strerror(error),
             error == EMFILE   ? " Raise `ulimit -n`."
             : error == EAGAIN ? " Raise `ulimit -u`."
                               : "");
    return 1;
}

static int fork_rank(const launch_plan *plan, int rank, const int streams[2], const sigset_t *mask,
                     pid_t *pid) {
    int failure_pipe[2];
    if (pipe2(failure_pipe, O_CLOEXEC) != 0) return explain_start_failure(rank, errno);
    pid_t keeper_pid = getpid(), child = fork();
    if (child == 0) become_rank(plan, rank, streams, mask, keeper_pid, failure_pipe[1]);
    start_failure failure = {.error = errno};
    close(failure_pipe[1]);
    /* A successful exec closes the pipe without a word. */
    bool started = child > 0 && read(failure_pipe[0], &failure, sizeof failure) <= 0;
    close(failure_pipe[0]);
    if (started) {
        *pid = child;
        return 0;
    }
    if (child > 0) waitpid(child, NULL, 0);
    return failure.is_from_exec ? explain_exec_failure(plan->command[0], failure.error)
                                : explain_start_failure(rank, failure.error);
}

int spawn_rank(const launch_plan *plan, int rank, tagged_output *output, const sigset_t *mask,
               pid_t *pid) {
    int streams[2] = {STDOUT_FILENO, STDERR_FILENO};
    if (output && !tagged_output_add(output, rank, streams)) {
        return explain_start_failure(rank, errno);
    }
    int code = fork_rank(plan, rank, streams, mask, pid);
    if (output) {
        close(streams[0]);
        close(streams[1]);
    }
    return code;
}

int spawn_server(const launch_plan *plan, int number, const sigset_t *mask, pid_t *pid) {
    return spawn_rank(plan, -1 - number, NULL, mask, pid);
}
