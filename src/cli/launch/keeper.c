#include "launch/keeper.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launch/descendants.h"
#include "launch/environment.h"
#include "launch/outcome.h"
#include "launch/spawn.h"
#include "launch/tagged_output.h"
#include "messages.h"
#include "seconds.h"

/* For helpers that a rank leaves behind, such as a `tee`, to finish by themselves. */
static const double straggler_grace = 0.5;
static const double recheck_interval = 0.02;

typedef enum { RUNNING, GRACE, ASKED_TO_STOP, KILLING } job_phase;

typedef struct keeper {
    const launch_plan *plan;
    rank_record *ranks;
    int running;
    int ended;
    bool has_children;
    job_phase phase;
    double deadline; /* of the phase */
    int stop_signal; /* the first that ddp got, or 0 */
    pid_t ranks_group;
    int notices; /* -1 once ddp is gone */
    int child_events;
    int victim_reports;
} keeper;

static void enter_phase(keeper *job, job_phase phase, double seconds) {
    if (phase <= job->phase) return;
    job->phase = phase;
    job->deadline = seconds_now() + seconds;
}

static void record_exit(keeper *job, pid_t pid, int status) {
    for (int rank = 0; rank < job->plan->ranks; rank++) {
        rank_record *record = &job->ranks[rank];
        if (record->pid != pid || record->end_order) continue;
        record->status = status;
        record->end_order = ++job->ended;
        job->running--;
        if (status != 0) enter_phase(job, GRACE, job->plan->grace);
    }
}

static void reap(keeper *job) {
    int status = 0;
    /* Merged SIGCHLDs name the child that ended first; waitpid(-1) would give the eldest. */
    struct signalfd_siginfo event;
    if (read(job->child_events, &event, sizeof event) == sizeof event && event.ssi_pid > 0 &&
        waitpid((pid_t)event.ssi_pid, &status, WNOHANG) > 0) {
        record_exit(job, (pid_t)event.ssi_pid, status);
    }
    pid_t pid = 0;
    while ((pid = waitpid(-1, &status, WNOHANG)) > 0) record_exit(job, pid, status);
    job->has_children = pid == 0;
}

static bool is_running(const rank_record *record) { return record->pid && !record->end_order; }

static void forward_signal(keeper *job, signal_notice notice) {
    for (int rank = 0; rank < job->plan->ranks; rank++) {
        const rank_record *record = &job->ranks[rank];
        if (!is_running(record)) continue;
        if (notice.reached_group && getpgid(record->pid) == job->ranks_group) continue;
        kill(record->pid, notice.number);
    }
    if (notice.number == SIGUSR1 || notice.number == SIGUSR2) return;
    if (!job->stop_signal) job->stop_signal = notice.number;
    enter_phase(job, ASKED_TO_STOP, job->plan->kill_after);
}

static void read_notice(keeper *job) {
    signal_notice notice;
    if (recv(job->notices, &notice, sizeof notice, 0) == sizeof notice) {
        forward_signal(job, notice);
        return;
    }
    job->notices = -1;
    enter_phase(job, KILLING, 0);
}

static void wait_for_event(keeper *job, double until) {
    struct pollfd watched[] = {{.fd = job->notices, .events = POLLIN},
                               {.fd = job->child_events, .events = POLLIN},
                               {.fd = job->victim_reports, .events = POLLIN}};
    double seconds = until - seconds_now();
    int milliseconds = seconds > 3600 ? 3600 * 1000 : seconds > 0 ? (int)(seconds * 1000) + 1 : 0;
    poll(watched, sizeof watched / sizeof *watched, milliseconds);
    reap(job);
    victim_reports_read(job->victim_reports, job->ranks, job->plan->ranks);
    if (watched[0].revents) read_notice(job);
}

static void stop_ranks(keeper *job, int number) {
    for (int rank = 0; rank < job->plan->ranks; rank++) {
        rank_record *record = &job->ranks[rank];
        if (!is_running(record)) continue;
        record->stopped_with = number;
        kill(record->pid, number);
        kill(record->pid, SIGCONT); /* a suspended rank could not act on SIGTERM */
    }
}

static void watch_ranks(keeper *job) {
    while (job->running > 0) {
        if (job->phase == GRACE && seconds_now() >= job->deadline) {
            stop_ranks(job, SIGTERM);
            enter_phase(job, ASKED_TO_STOP, job->plan->kill_after);
        }
        if (job->phase >= ASKED_TO_STOP && seconds_now() >= job->deadline) {
            stop_ranks(job, SIGKILL);
            job->phase = KILLING;
            job->deadline = INFINITY;
        }
        wait_for_event(job, job->deadline);
    }
}

static void wait_for_stragglers(keeper *job, double seconds) {
    double until = seconds_now() + seconds;
    while (job->has_children && job->phase != KILLING && seconds_now() < until) {
        wait_for_event(job, until);
    }
}

static void remove_stragglers(keeper *job) {
    wait_for_stragglers(job, straggler_grace);
    if (job->has_children && job->phase != KILLING && descendants_signal(SIGTERM) > 0) {
        wait_for_stragglers(job, job->plan->kill_after);
    }
    while (job->has_children && descendants_signal(SIGKILL) > 0) {
        wait_for_event(job, seconds_now() + recheck_interval);
    }
}

/* Waits for a slow reader as any program would: until it is told to stop. */
static bool drain_output(keeper *job, tagged_output *output) {
    double until = INFINITY;
    while (!tagged_output_finish(output, recheck_interval)) {
        wait_for_event(job, 0);
        bool told_to_stop = job->stop_signal || job->notices < 0;
        if (told_to_stop && until == INFINITY) until = seconds_now() + straggler_grace;
        if (seconds_now() >= until) return false;
    }
    return true;
}

/* Returns 0, or the exit code after one complaint. */
static int start_ranks(keeper *job, tagged_output *output, const sigset_t *rank_mask) {
    for (int rank = 0; rank < job->plan->ranks; rank++) {
        int code = spawn_rank(job->plan, rank, output, rank_mask, &job->ranks[rank].pid);
        if (code != 0) return code;
        job->running++;
    }
    return 0;
}

static int open_child_events(void) {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, SIGCHLD);
    /* A suspended rank's signal would hide which rank ended first. */
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL, .sa_flags = SA_NOCLDSTOP}, NULL);
    int fd = signalfd(-1, &only, SFD_CLOEXEC | SFD_NONBLOCK);
    if (fd < 0) give_up("cannot watch the ranks: %s.", strerror(errno));
    return fd;
}

int keeper_run(const launch_plan *plan, int notices, const sigset_t *rank_mask) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    prctl(PR_SET_NAME, "rank-keeper");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    const char *job_name = environment_set_for_job(plan);
    keeper job = {.plan = plan,
                  .ranks = allocate(plan->ranks, sizeof(rank_record)),
                  .deadline = INFINITY,
                  .ranks_group = getpgrp(),
                  .notices = notices,
                  .child_events = open_child_events(),
                  .victim_reports = victim_reports_open(job_name)};
    tagged_output *output = plan->tag ? tagged_output_create(plan->ranks) : NULL;

    int code = start_ranks(&job, output, rank_mask);
    setpgid(0, 0);
    if (code == 0 && output && !tagged_output_start(output)) code = 1;
    if (code != 0) enter_phase(&job, KILLING, 0);
    watch_ranks(&job);
    remove_stragglers(&job);

    if (code == 0 && output && !drain_output(&job, output)) {
        code = EXIT_SIGNAL_BASE + job.stop_signal;
    }
    if (code == 0 && job.notices >= 0) {
        bool output_lost = output && tagged_output_report_loss(output);
        code = outcome_report(job.ranks, plan->ranks, job.stop_signal);
        if (code == 0 && output_lost) code = 1;
    }
    free(job.ranks);
    return code;
}
