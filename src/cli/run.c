#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "commands.h"
#include "launch/launch.h"
#include "messages.h"
#include "nodes.h"

static bool is_python_file(const char *program) {
    const char *suffix = strrchr(program, '.');
    return suffix && strcmp(suffix, ".py") == 0;
}

/* The Python beside `ddp` is the one into which libddp was installed, activated or not. */
static const char *find_python(char beside[PATH_MAX]) {
    const char *invoked = program_invocation_name;
    const char *slash = strrchr(invoked, '/');
    if (!slash) return "python3";
    snprintf(beside, PATH_MAX, "%.*s/python3", (int)(slash - invoked), invoked);
    return access(beside, X_OK) == 0 ? beside : "python3";
}

static int launch_with_python(launch_plan plan, const char *python) {
    if (access(plan.command[0], R_OK) != 0) {
        complain("cannot read %s: %s.", plan.command[0], strerror(errno));
        return EXIT_NOT_FOUND;
    }
    size_t count = 0;
    while (plan.command[count]) count++;
    char beside[PATH_MAX];
    char **command = allocate(count + 2, sizeof *command);
    command[0] = (char *)(python ? python : find_python(beside));
    for (size_t i = 0; i < count; i++) command[i + 1] = plan.command[i];
    plan.command = command;
    int code = launch(&plan);
    free((void *)command);
    return code;
}

int command_run(char **arguments) {
    messages_set_speaker("ddp run");
    enum {
        RANKS = NODE_OPTION_COUNT,
        SERVERS,
        MAX_RESTARTS,
        KEEP_GOING,
        TAG,
        PIN,
        PYTHON,
        PORT,
        GRACE,
        KILL_AFTER,
        OPTION_COUNT
    };
    cli_option options[OPTION_COUNT] = {
        [RANKS] = {"--ranks", 'n', "N", "The number of ranks on this host. Required.", NULL},
        [SERVERS] = {"--servers", 0, "K", "Start K servers on this host, beside the ranks.", "0"},
        [MAX_RESTARTS] = {"--max-restarts", 0, "N",
                          "Start all ranks anew after a failure, N times at most.", "0"},
        [KEEP_GOING] = {"--keep-going", 0, NULL,
                        "Let the survivors of a failure run on, to shrink.", NULL},
        [TAG] = {"--tag", 0, NULL, "Start each line of output with its rank.", NULL},
        [PIN] = {"--pin", 0, NULL, "Bind each rank to its share of the CPUs.", NULL},
        [PYTHON] = {"--python", 0, "PATH", "Run PROGRAM with this Python.", NULL},
        [PORT] = {"--port", 0, "PORT", "MASTER_PORT, in place of a free one.", NULL},
        [GRACE] = {"--grace", 0, "SECONDS", "From a rank's failure to SIGTERM for the others.",
                   "2"},
        [KILL_AFTER] = {"--kill-after", 0, "SECONDS", "From a signal to stop to SIGKILL.", "10"},
    };
    nodes_declare(options);
    static const char ranks[] = "Give this host's ranks with -n.";
    static const char hosts[] = "Start ddp run on each host, with --nnodes.";
    static const cli_hint hints[] = {
        {"-np", ranks},     {"--nproc-per-node", ranks}, {"--nproc_per_node", ranks},
        {"--hosts", hosts}, {"--hostfile", hosts},       {0}};
    cli_syntax syntax = {
        .introduction =
            "Usage: ddp run -n N [OPTIONS] PROGRAM [ARGUMENTS]\n\n"
            "Starts N ranks of PROGRAM on this host, with torchrun's variables. A .py file is\n"
            "run with Python. If a rank fails, the others are stopped and its exit code is ours.\n",
        .closing = "Examples:\n"
                   "  ddp run -n 2 train.py --epochs 3\n"
                   "  ddp run -n 4 --tag ./train\n"
                   "  ddp run -n 8 --nnodes 2 --node-rank 0 --address node0:29400 train.py\n",
        .options = options,
        .option_count = OPTION_COUNT,
        .takes_operands = true,
        .hints = hints};
    char **command = options_parse(&syntax, arguments);
    if (!options[RANKS].value) {
        usage_error("give the number of ranks before the program, as in `ddp run -n 2 train.py`.");
    }
    launch_plan plan = {.command = command,
                        .nodes = nodes_read(options),
                        .ranks = (int)option_integer(&options[RANKS], 1, LAUNCH_MOST_RANKS),
                        .servers = (int)option_integer(&options[SERVERS], 0, LAUNCH_MOST_SERVERS),
                        .port =
                            options[PORT].value ? (int)option_integer(&options[PORT], 1, 65535) : 0,
                        .max_restarts = (int)option_integer(&options[MAX_RESTARTS], 0, INT_MAX),
                        .keeps_going = options[KEEP_GOING].value != NULL,
                        .tag = options[TAG].value != NULL,
                        .pin = options[PIN].value != NULL,
                        .grace = option_seconds(&options[GRACE]),
                        .kill_after = option_seconds(&options[KILL_AFTER])};
    if (plan.keeps_going && plan.max_restarts > 0)
        usage_error("--keep-going and --max-restarts are two ways to recover. Give one of them.");
    if (!*command) usage_error("name a program, as in `ddp run -n 2 train.py`.");
    const char *python = options[PYTHON].value;
    return python || is_python_file(*command) ? launch_with_python(plan, python) : launch(&plan);
}
