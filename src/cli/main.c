#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "commands.h"
#include "ddp_abi.h"
#include "messages.h"
#include "options.h"

static const char help[] = "Usage: ddp COMMAND [OPTIONS]\n"
                           "\n"
                           "Commands:\n"
                           "  run     Start N ranks of a program on this host.\n"
                           "  serve   Run a parameter server or a BytePS server.\n"
                           "  bench   Measure a collective's latency and bandwidth.\n"
                           "  doctor  Test a job's hosts and the network between them.\n"
                           "  info    Show the version, kernels, transports and settings.\n"
                           "\n"
                           "Options:\n"
                           "  -h, --help  Show this text; after a command, that command's.\n"
                           "  --version   Show the version.\n"
                           "\n"
                           "Example:\n"
                           "  ddp run -n 2 train.py\n";

/* Otherwise the first pipe that we open would take the place of a closed standard stream. */
static void open_closed_standard_streams(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) return;
    }
}

static int dispatch(const char *command, char **arguments) {
    if (strcmp(command, "run") == 0) return command_run(arguments);
    if (strcmp(command, "serve") == 0) return command_serve(arguments);
    if (strcmp(command, "bench") == 0) return command_bench(arguments);
    if (strcmp(command, "doctor") == 0) return command_doctor(arguments);
    if (strcmp(command, "info") == 0) return command_info(arguments);
    if (strcmp(command, "--help") == 0 || strcmp(command, "-h") == 0) {
        fputs(help, stdout);
        return 0;
    }
    if (strcmp(command, "--version") == 0) {
        int32_t version = ddp_version();
        printf("ddp %d.%d.%d\n", version / 1000000, version / 1000 % 1000, version % 1000);
        return 0;
    }
    usage_error("\"%s\" is not a command. Use run, serve, bench, doctor or info.", command);
}

int main(int argc, char **argv) {
    open_closed_standard_streams();
    if (argc < 2) {
        fputs(help, stderr);
        return EXIT_USAGE;
    }
    int code = dispatch(argv[1], argv + 2);
    if (fflush(stdout) == 0 && !ferror(stdout)) return code;
    complain("cannot write the output: %s.", strerror(errno));
    return 1;
}
