#include "launch/servers.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launch/spawn.h"
#include "messages.h"

static void announce(const char *address) {
    const char *before = getenv("LIBDDP_SERVERS");
    char *list = NULL;
    if (asprintf(&list, "%s%s%s", before ? before : "", before && *before ? "," : "", address) <
            0 ||
        setenv("LIBDDP_SERVERS", list, 1) != 0) {
        give_up("cannot set LIBDDP_SERVERS: %s.", strerror(errno));
    }
    free(list);
}

int servers_start(server_crew *crew, const launch_plan *plan, const roster *roll,
                  const sigset_t *mask) {
    char self[PATH_MAX] = "", address[ROSTER_TEXT_CAPACITY + 32], grace[32];
    if (plan->servers == 0) return 0;
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0) {
        complain("cannot find its own program, to start the servers: %s.", strerror(errno));
        return 1;
    }
    /* A signal to the whole job leaves the ranks this long to save the servers' state. */
    snprintf(grace, sizeof grace, "%g", plan->kill_after);
    char *command[] = {self, "serve", "--quiet", "--address", address, "--grace", grace, NULL};
    const launch_plan serving = {.command = command};
    crew->pids = allocate((size_t)plan->servers, sizeof *crew->pids);
    for (; crew->count < plan->servers; crew->count++) {
        snprintf(address, sizeof address, "@%s-%d-%d", roll->name, plan->nodes.rank, crew->count);
        int code = spawn_server(&serving, crew->count, mask, &crew->pids[crew->count]);
        if (code != 0) return code;
        announce(address);
    }
    return 0;
}

bool servers_blame(server_crew *crew, pid_t pid, int status) {
    for (int i = 0; i < crew->count; i++) {
        if (crew->pids[i] != pid) continue;
        if (!crew->failed.pid)
            crew->failed = (rank_record){.rank = i, .pid = pid, .status = status};
        return true;
    }
    return false;
}

void servers_forget(server_crew *crew, pid_t pid) {
    for (int i = 0; i < crew->count; i++) {
        if (crew->pids[i] == pid) crew->pids[i] = 0;
    }
}

bool servers_stop(server_crew *crew) {
    bool has_any = crew->count > 0;
    for (int i = 0; i < crew->count; i++) {
        if (crew->pids[i] && kill(crew->pids[i], SIGKILL) == 0) waitpid(crew->pids[i], NULL, 0);
    }
    free(crew->pids);
    crew->pids = NULL;
    crew->count = 0;
    return has_any;
}

int servers_report(const server_crew *crew, int code) {
    if (code == 0 || !crew->failed.pid) return code;
    int own_code = outcome_report_end("server", &crew->failed);
    return own_code ? own_code : code;
}
