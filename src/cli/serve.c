#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "commands.h"
#include "ddp_abi.h"
#include "messages.h"
#include "options.h"
#include "seconds.h"

typedef struct ending {
    double idle, grace; /* seconds */
} ending;

/* What nohup ignores stays ignored. The user's signals are for the workers of its process group. */
static sigset_t block_stop_signals(void) {
    static const int stopping[] = {SIGHUP, SIGINT, SIGTERM};
    sigset_t blocked;
    sigemptyset(&blocked);
    for (size_t i = 0; i < sizeof stopping / sizeof *stopping; i++) {
        struct sigaction action;
        sigaction(stopping[i], NULL, &action);
        if (action.sa_handler != SIG_IGN) sigaddset(&blocked, stopping[i]);
    }
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    signal(SIGUSR1, SIG_IGN);
    signal(SIGUSR2, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    return blocked;
}

static ddp_server_load load_of(const ddp_server *server) {
    ddp_server_load load = {.struct_size = sizeof load};
    ddp_server_get_load(server, &load);
    return load;
}

static void wait_for_end(const ddp_server *server, const sigset_t *stop_signals, ending terms) {
    const struct timespec tick = {.tv_nsec = 100000000};
    double stop_at = INFINITY, busy_at = INFINITY;
    for (uint64_t served = 0;;) {
        bool is_signalled = sigtimedwait(stop_signals, NULL, &tick) > 0;
        const ddp_server_load load = load_of(server);
        double now = seconds_now();
        if (is_signalled && stop_at == INFINITY) stop_at = now + terms.grace;
        if (load.open_sets > 0 || load.served_sets != served) busy_at = now;
        served = load.served_sets;
        if (now >= stop_at) return;
        if (load.open_sets == 0 && (stop_at < INFINITY || now - busy_at >= terms.idle)) return;
    }
}

int command_serve(char **arguments) {
    messages_set_speaker("ddp serve");
    enum { ADDRESS, IDLE, GRACE, QUIET, OPTION_COUNT };
    cli_option options[OPTION_COUNT] = {
        [ADDRESS] = {"--address", 0, "ADDRESS", "Where to listen: HOST:PORT or @NAME. Required.",
                     NULL},
        [IDLE] = {"--idle", 0, "SECONDS", "Exit once the last worker has been gone for this long.",
                  NULL},
        [GRACE] = {"--grace", 0, "SECONDS", "After a signal to stop, serve the workers this long.",
                   "0"},
        [QUIET] = {"--quiet", 0, NULL, "Show neither the address nor the load.", NULL},
    };
    const cli_syntax syntax = {
        .introduction =
            "Usage: ddp serve --address ADDRESS [OPTIONS]\n\n"
            "Runs a server for the parameter server and BytePS strategies until it is stopped.\n"
            "Give its address to the workers in LIBDDP_SERVERS, and both the same LIBDDP_TOKEN.\n",
        .closing = "Examples:\n"
                   "  ddp serve --address spare0:7000\n"
                   "  srun -N 2 ddp serve --address 0.0.0.0:7000 --idle 60\n",
        .options = options,
        .option_count = OPTION_COUNT};
    options_parse(&syntax, arguments);
    if (!options[ADDRESS].value)
        usage_error("give an address to listen at, as in `ddp serve --address spare0:7000`.");
    const ending terms = {.idle = options[IDLE].value ? option_seconds(&options[IDLE]) : INFINITY,
                          .grace = option_seconds(&options[GRACE])};
    const sigset_t stop_signals = block_stop_signals();
    const ddp_server_options wanted = {.struct_size = sizeof wanted,
                                       .address = options[ADDRESS].value};
    ddp_server *server = NULL;
    ddp_status status = ddp_server_create(&wanted, &server);
    if (status == DDP_ERROR_ARGUMENT)
        usage_error("--address is \"%s\". Write it as HOST:PORT, [IPv6]:PORT or @NAME.",
                    wanted.address);
    if (status != DDP_OK) give_up("%s", ddp_last_error());
    if (!options[QUIET].value) show("Serving at %s", ddp_server_address(server));
    fflush(stdout);

    wait_for_end(server, &stop_signals, terms);
    const ddp_server_load load = load_of(server);
    ddp_server_destroy(server);
    if (load.open_sets > 0) complain("stopped while workers were still connected.");
    if (!options[QUIET].value) {
        show("Sets: %" PRIu64 ". Bytes received: %" PRIu64 ". Bytes sent: %" PRIu64 ".",
             load.served_sets, load.bytes_received, load.bytes_sent);
    }
    return 0;
}
