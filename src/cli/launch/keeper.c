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
#include "launch/liaison.h"
#include "launch/outcome.h"
#include "launch/servers.h"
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
    server_crew servers;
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
    roster roll;
    int nodes; /* the liaison; -1 if there is none, or no longer */
    bool has_reported_failure;
    node_news order; /* the latest from node 0 */
} keeper;

static void enter_phase(keeper *job, job_phase phase, double seconds) {
    if (phase <= job->phase) return;
    job->phase = phase;
    job->deadline = seconds_now() + seconds;
}

static void note_failure(keeper *job) {
    if (job->plan->keeps_going) return;
    enter_phase(job, GRACE, job->plan->grace);
    if (job->nodes < 0 || job->has_reported_failure) return;
    job->has_reported_failure = true;
    liaison_tell(job->nodes, &(node_news){.kind = NEWS_FAILURE});
}

static void record_exit(keeper *job, pid_t pid, int status) {
    if (job->phase == RUNNING && job->running > 0 && servers_blame(&job->servers, pid, status))
        note_failure(job);
    servers_forget(&job->servers, pid);
    for (int rank = 0; rank < job->plan->ranks; rank++) {
        rank_record *record = &job->ranks[rank];
        if (record->pid != pid || record->end_order) continue;
        record->status = status;
        record->end_order = ++job->ended;
        job->running--;
        if (status != 0) note_failure(job);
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

static void hear_nodes(keeper *job) {
    node_news news;
    if (liaison_hear(job->nodes, &news)) {
        job->order = news;
        if (news.kind == NEWS_START) job->roll = news.roll;
    } else {
        job->nodes = -1;
    }
    if (job->plan->keeps_going && job->running + job->ended > 0) return;
    if (job->nodes < 0 || news.kind == NEWS_FAILURE) enter_phase(job, GRACE, job->plan->grace);
}

static void wait_for_event(keeper *job, double until) {
    struct pollfd watched[] = {{.fd = job->notices, .events = POLLIN},
                               {.fd = job->child_events, .events = POLLIN},
                               {.fd = job->victim_reports, .events = POLLIN},
                               {.fd = job->nodes, .events = POLLIN}};
    double seconds = until - seconds_now();
    int milliseconds = seconds > 3600 ? 3600 * 1000 : seconds > 0 ? (int)(seconds * 1000) + 1 : 0;
    poll(watched, sizeof watched / sizeof *watched, milliseconds);
    reap(job);
    victim_reports_read(job->victim_reports, job->ranks, job->plan->ranks);
    if (watched[0].revents) read_notice(job);
    if (watched[3].revents) hear_nodes(job);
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

static bool serves_other_nodes(const launch_plan *plan) {
    return plan->servers > 0 && plan->nodes.count > 1;
}

static void remove_stragglers(keeper *job) {
    if (servers_stop(&job->servers)) reap(job);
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
        rank_record *record = &job->ranks[rank];
        record->rank = job->roll.first_rank + rank;
        environment_set_for_rank(record->rank, rank);
        int code = spawn_rank(job->plan, rank, output, rank_mask, &record->pid);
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

/* False if the ranks are not to start. */
static bool meet_nodes(keeper *job) {
    liaison_tell(job->nodes, &(node_news){.kind = NEWS_READY, .roll = job->roll});
    while (job->phase == RUNNING && job->order.kind != NEWS_START) wait_for_event(job, INFINITY);
    return job->phase == RUNNING;
}

/* Waits for the other nodes' ranks, and returns the code of the whole job. */
static int part_from_nodes(keeper *job, int code, bool *is_final) {
    liaison_tell(job->nodes, &(node_news){.kind = NEWS_END, .code = code, .is_final = *is_final});
    double until = INFINITY;
    while (job->nodes >= 0 && job->notices >= 0 && seconds_now() < until) {
        if (job->stop_signal && until == INFINITY) {
            until = seconds_now() + job->plan->grace + job->plan->kill_after;
        }
        wait_for_event(job, until);
    }
    if (job->plan->keeps_going) return code;
    if (job->order.kind != NEWS_END) return code ? code : 1;
    *is_final = job->order.is_final;
    if (job->order.node < 0 || job->order.node == job->plan->nodes.rank) return code;
    complain("node %d failed first, with code %d. Its output has the cause.", job->order.node,
             job->order.code);
    return job->order.code > 0 && job->order.code < 256 ? job->order.code : 1;
}

/* Returns this node's exit code. Sets *is_final after a failure that a restart would not cure. */
static int run_ranks(keeper *job, const sigset_t *rank_mask, bool *is_final) {
    const launch_plan *plan = job->plan;
    environment_set_for_job(plan, &job->roll);
    job->victim_reports = victim_reports_open(job->roll.name);
    tagged_output *output =
        plan->tag ? tagged_output_create(plan->ranks, job->roll.first_rank) : NULL;

    int code = servers_start(&job->servers, plan, &job->roll, rank_mask);
    if (code == 0) code = start_ranks(job, output, rank_mask);
    setpgid(0, 0);
    if (code == 0 && output && !tagged_output_start(output)) code = 1;
    if (code != 0) enter_phase(job, KILLING, 0);
    watch_ranks(job);
    if (!serves_other_nodes(plan)) remove_stragglers(job);

    if (code == 0 && output && !drain_output(job, output)) {
        code = EXIT_SIGNAL_BASE + job->stop_signal;
    }
    *is_final = true;
    if (code != 0 || job->notices < 0) return code;
    bool output_lost = output && tagged_output_report_loss(output);
    *is_final = output_lost || job->stop_signal;
    code = outcome_report(job->ranks, plan->ranks, job->stop_signal);
    if (!job->stop_signal) code = servers_report(&job->servers, code);
    for (int rank = 0; plan->keeps_going && !job->stop_signal && rank < plan->ranks; rank++) {
        if (job->ranks[rank].status == 0) code = 0;
    }
    return code == 0 && output_lost ? 1 : code;
}

static void ask_for_restart(const keeper *job) {
    if (job->roll.generation >= job->roll.max_restarts) return;
    int next = job->roll.generation + 1;
    complain("restart %d of %d.", next, job->roll.max_restarts);
    send(job->notices, &next, sizeof next, MSG_NOSIGNAL);
}

int keeper_run(const launch_plan *plan, int generation, int notices, int nodes,
               const sigset_t *rank_mask) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    prctl(PR_SET_NAME, "rank-keeper");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    keeper job = {.plan = plan,
                  .ranks = allocate(plan->ranks, sizeof(rank_record)),
                  .deadline = INFINITY,
                  .ranks_group = getpgrp(),
                  .notices = notices,
                  .child_events = open_child_events(),
                  .victim_reports = -1,
                  .roll = roster_draw(plan, generation),
                  .nodes = nodes};
    bool is_final = true;
    int code = 0;
    if (nodes >= 0 && !meet_nodes(&job)) {
        code = job.stop_signal ? EXIT_SIGNAL_BASE + job.stop_signal : 1;
    } else {
        code = run_ranks(&job, rank_mask, &is_final);
        if (nodes >= 0) code = part_from_nodes(&job, code, &is_final);
        if (serves_other_nodes(plan)) remove_stragglers(&job);
    }
    if (code != 0 && !is_final && !job.stop_signal) ask_for_restart(&job);
    free(job.ranks);
    return code;
}
