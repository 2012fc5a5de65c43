#include "control/launcher.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"
#include "control/ancestry.h"

/* Lists end with null. */
struct launcher {
    const char *name;
    const char *rank;
    const char *size;
    const char *local_size;  /* ranks on this host; null if it has no such variable */
    const char *host_count;  /* likewise */
    const char *signs[5];    /* any of these shows that it started this process */
    const char *job_keys[5]; /* tell its jobs and their restarts apart; the first is essential */
    const char *host_key;    /* one of those that can differ between the hosts of a job */
};

enum { TORCHRUN, OPEN_MPI, HYDRA, SLURM, LAUNCHER_COUNT };

/* In the usual order of nesting, from the inside. */
static const launcher launchers[LAUNCHER_COUNT] = {
    [TORCHRUN] = {.name = "torchrun or ddp run",
                  .rank = "RANK",
                  .size = "WORLD_SIZE",
                  .local_size = "LOCAL_WORLD_SIZE",
                  .signs = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "TORCHELASTIC_RUN_ID"},
                  .job_keys = {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"},
                  .host_key = "TORCHELASTIC_RESTART_COUNT"},
    [OPEN_MPI] = {.name = "Open MPI",
                  .rank = "OMPI_COMM_WORLD_RANK",
                  .size = "OMPI_COMM_WORLD_SIZE",
                  .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
                  .signs = {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                  /* Version 4's namespace is a 16-bit hash; the server's port is unique. */
                  .job_keys = {"PMIX_NAMESPACE", "PMIX_SERVER_URI2"},
                  .host_key = "PMIX_SERVER_URI2"},
    [HYDRA] = {.name = "MPICH's mpiexec",
               .rank = "PMI_RANK",
               .size = "PMI_SIZE",
               .local_size = "MPI_LOCALNRANKS",
               .signs = {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"}},
    /* A batch script has SLURM_PROCID too, but no step. */
    [SLURM] = {.name = "srun",
               .rank = "SLURM_PROCID",
               .size = "SLURM_STEP_NUM_TASKS",
               .host_count = "SLURM_STEP_NUM_NODES",
               .signs = {"SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"},
               .job_keys = {"SLURM_STEP_ID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT"}},
};

/* Null if the variable is not set or is empty. */
static const char *value_of(const char *variable) {
    const char *value = variable ? getenv(variable) : NULL;
    return value && *value ? value : NULL;
}

/* Leaves *number alone if the variable is not set. */
static ddp_status read_number(const char *variable, int32_t least, int32_t most, int32_t *number) {
    const char *text = value_of(variable);
    if (!text) return DDP_OK;
    int64_t parsed = 0;
    if (text_to_integer(text, least, most, &parsed)) {
        *number = (int32_t)parsed;
        return DDP_OK;
    }
    char shown[64];
    text_copy_printable(shown, sizeof shown, text);
    return status_fail(DDP_ERROR_SETTING, "%s is \"%s\". Set it to a whole number from %d to %d.",
                       variable, shown, least, most);
}

/* Slurm numbers the shell of salloc and other steps that are no job from the top of 32 bits. */
static bool in_special_slurm_step(void) {
    const char *step = value_of("SLURM_STEP_ID");
    int64_t number = 0;
    return step && (text_to_integer(step, 0xFFFFFFF0, 0xFFFFFFFF, &number) ||
                    text_to_integer(step, -16, -1, &number));
}

/* A variable that shows this launcher, or null. */
static const char *sign_of(const launcher *candidate) {
    if (candidate == &launchers[SLURM] && in_special_slurm_step()) return NULL;
    /* srun --mpi=pmi2 sets PMI_RANK as well, but only Slurm's own variables count the hosts. */
    if (candidate == &launchers[HYDRA] && !value_of("MPI_LOCALRANKID") &&
        !value_of("MPI_LOCALNRANKS") && value_of("SLURM_STEP_NUM_TASKS")) {
        return NULL;
    }
    for (const char *const *sign = candidate->signs; *sign; sign++) {
        if (value_of(*sign)) return *sign;
    }
    return NULL;
}

static bool started_nearer(const launcher *one, const launcher *other) {
    ancestor first;
    ancestor second;
    return ancestry_find_setter(one->signs, &first) &&
           ancestry_find_setter(other->signs, &second) && first.distance < second.distance;
}

/* The usual order, unless the process tree shows otherwise: mpirun in a container that sets RANK.
 */
static const launcher *innermost(void) {
    const launcher *chosen = NULL;
    for (const launcher *next = launchers; next < launchers + LAUNCHER_COUNT; next++) {
        if (!sign_of(next) || !value_of(next->rank)) continue;
        if (!chosen || started_nearer(next, chosen)) chosen = next;
    }
    return chosen;
}

static ddp_status fail_incomplete(const launcher *by, const char *missing) {
    return status_fail(DDP_ERROR_SETTING,
                       "%s is set, as by %s, but %s is not. Set both %s and %s, or unset %s to "
                       "run alone.",
                       sign_of(by), by->name, missing, by->rank, by->size, sign_of(by));
}

/* Scripts often export WORLD_SIZE around srun or mpirun. Any other trace of a launcher that gave
 * no rank means that something was lost on the way. */
static ddp_status check_traces(const launch *found) {
    for (const launcher *next = launchers; next < launchers + LAUNCHER_COUNT; next++) {
        if (next == found->by) break;
        if (!sign_of(next) || value_of(next->rank)) continue;
        int32_t size = found->size;
        ddp_status status = read_number(next->size, 1, INT32_MAX, &size);
        if (status != DDP_OK) return status;
        bool explained = found->by && size == found->size && (size > 1 || value_of(next->size));
        if (!explained) return fail_incomplete(next, next->rank);
    }
    return DDP_OK;
}

ddp_status launcher_read(launch *found) {
    const launcher *by = innermost();
    *found = (launch){.by = by, .rank = 0, .size = 1};
    if (by) {
        if (!value_of(by->size)) return fail_incomplete(by, by->size);
        ddp_status status = read_number(by->size, 1, INT32_MAX, &found->size);
        if (status == DDP_OK) status = read_number(by->rank, 0, INT32_MAX, &found->rank);
        if (status != DDP_OK) return status;
        if (found->rank >= found->size) {
            return status_fail(DDP_ERROR_SETTING,
                               "%s is %d, which is out of range: %s is %d. Number the ranks from "
                               "0 to %d.",
                               by->rank, found->rank, by->size, found->size, found->size - 1);
        }
    }
    return check_traces(found);
}

static bool has_value(const char *variable, int32_t expected) {
    const char *text = value_of(variable);
    int64_t number = 0;
    return text && text_to_integer(text, expected, expected, &number);
}

/* Scripts often copy RANK and WORLD_SIZE from an outer launcher, which knows more. Null if not. */
static const launcher *copied_from(const launch *found) {
    if (found->by != &launchers[TORCHRUN] || value_of(found->by->local_size)) return NULL;
    for (const launcher *outer = found->by + 1; outer < launchers + LAUNCHER_COUNT; outer++) {
        if (sign_of(outer) && has_value(outer->size, found->size)) return outer;
    }
    return NULL;
}

ddp_status launcher_read_spread(launch *found) {
    if (!found->by || found->size == 1) return DDP_OK;
    const launcher *by = copied_from(found);
    if (!by || !has_value(by->rank, found->rank)) by = found->by;
    const char *agent = value_of("TORCHELASTIC_USE_AGENT_STORE");
    found->has_agent_store = by == &launchers[TORCHRUN] && agent && strcmp(agent, "True") == 0;
    found->is_slurm_step = by == &launchers[SLURM];

    int32_t local_size = found->size;
    int32_t hosts = 1;
    ddp_status status = read_number(by->local_size, 1, INT32_MAX, &local_size);
    if (status == DDP_OK) status = read_number(by->host_count, 1, INT32_MAX, &hosts);
    found->evidence = by->host_count ? by->host_count : by->local_size;
    if (value_of(found->evidence)) {
        found->spread = local_size < found->size || hosts > 1 ? SPREAD_HOSTS : SPREAD_ONE_HOST;
    }
    return status;
}

static void add_key(job_identity *identity, const char *name, const char *value) {
    if (!value || !*value) return;
    identity->hash = hash_text(hash_text(identity->hash, name), value);
    if (identity->shown[0]) return;
    char shown[80];
    text_copy_printable(shown, sizeof shown, value);
    text_append(identity->shown, sizeof identity->shown, "%s=%s", name, shown);
}

/* No variable names a job of hydra, but one proxy process starts all its ranks on a host. */
static pid_t hydra_proxy(void) {
    ancestor proxy;
    if (ancestry_find_setter(launchers[HYDRA].signs, &proxy)) return proxy.pid;
    /* Second best, because MPI_Finalize and some wrappers close this descriptor. */
    const char *text = value_of("PMI_FD");
    int64_t fd = -1;
    struct ucred peer;
    socklen_t length = sizeof peer;
    bool known = text && text_to_integer(text, 0, INT32_MAX, &fd) &&
                 getsockopt((int)fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0;
    return known ? peer.pid : 0;
}

static bool add_hydra_key(job_identity *identity) {
    pid_t proxy = hydra_proxy();
    if (proxy <= 0) return false;
    char text[16];
    snprintf(text, sizeof text, "%d", proxy);
    add_key(identity, "the launcher with pid", text);
    /* Containers can share a network, and with it socket names, while their pids repeat. */
    struct stat pids;
    if (stat("/proc/self/ns/pid", &pids) == 0) {
        identity->hash = hash_bytes(identity->hash, &pids.st_ino, sizeof pids.st_ino);
    }
    return true;
}

/* False if the essential one is missing. */
static bool add_keys(job_identity *identity, const launcher *by, job_spread spread) {
    if (by == &launchers[HYDRA]) return spread != SPREAD_HOSTS && add_hydra_key(identity);
    for (const char *const *key = by->job_keys; *key; key++) {
        bool may_differ = spread == SPREAD_HOSTS && by->host_key && strcmp(*key, by->host_key) == 0;
        if (!may_differ) add_key(identity, *key, getenv(*key));
    }
    return value_of(by->job_keys[0]) != NULL;
}

static ddp_status check_master(const launcher *by, bool required) {
    int32_t port = 0;
    ddp_status status = read_number("MASTER_PORT", 0, 65535, &port);
    if (status != DDP_OK || !required) return status;
    const char *missing = NULL;
    if (!value_of("MASTER_ADDR")) missing = "MASTER_ADDR";
    if (!value_of("MASTER_PORT")) missing = by->job_keys[0] ? by->job_keys[0] : "PMI_FD";
    if (!missing) return DDP_OK;
    return status_fail(DDP_ERROR_SETTING,
                       "%s is not set, so the ranks cannot find each other. Set MASTER_ADDR and "
                       "MASTER_PORT, or LIBDDP_JOB, or LIBDDP_ADDRESS, alike on all ranks.",
                       missing);
}

ddp_status launcher_identify(const launch *found, const char *job_name, bool required,
                             job_identity *identity) {
    const launcher *torchrun = &launchers[TORCHRUN];
    const launcher *by = found->by ? found->by : torchrun;
    *identity = (job_identity){.hash = HASH_START, .distinctive = true};
    /* The name alone is not enough: two jobs may have inherited it from an outer launcher. */
    add_key(identity, "LIBDDP_JOB", job_name);
    if (by != torchrun && add_keys(identity, by, found->spread)) return DDP_OK;

    add_keys(identity, torchrun, found->spread);
    identity->distinctive = *job_name || value_of("TORCHELASTIC_RUN_ID");
    if (!identity->distinctive) add_key(identity, "SLURM_JOB_ID", getenv("SLURM_JOB_ID"));
    const launcher *outer = copied_from(found);
    if (outer) add_keys(identity, outer, found->spread);
    /* On several hosts, the master's address is what hydra's ranks have to go by. */
    bool goes_by_master = by == &launchers[HYDRA] && found->spread == SPREAD_HOSTS;
    if (!identity->shown[0]) text_copy(identity->shown, sizeof identity->shown, by->name);
    return check_master(by, required && !*job_name && !goes_by_master);
}
