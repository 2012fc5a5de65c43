#include "launch/environment.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "launch/cpus.h"
#include "messages.h"

static void set_text(const char *name, const char *value) {
    if (setenv(name, value, 1) != 0) give_up("cannot set %s: %s.", name, strerror(errno));
}

static void set_number(const char *name, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    set_text(name, text);
}

static bool is_set(const char *name) {
    const char *value = getenv(name);
    return value && *value;
}

/* An outer torchrun's variables would send the ranks to its store. */
static void drop_torchelastic_variables(void) {
    static const char prefix[] = "TORCHELASTIC_";
    for (size_t i = 0; environ && environ[i];) {
        const char *equals = strchr(environ[i], '=');
        if (!equals || strncmp(environ[i], prefix, sizeof prefix - 1) != 0) {
            i++;
            continue;
        }
        size_t length = (size_t)(equals - environ[i]);
        char *name = memcpy(allocate(length + 1, 1), environ[i], length);
        unsetenv(name);
        free(name);
        i = 0;
    }
}

/* Otherwise loading UCX takes signals and rewrites libc's mmap family under running threads. */
static void switch_off_ucx_hooks(void) {
    if (!is_set("UCX_MEM_EVENTS")) set_text("UCX_MEM_EVENTS", "n");
    /* For this one, empty is a choice. */
    if (!getenv("UCX_HANDLE_ERRORS")) set_text("UCX_HANDLE_ERRORS", "none");
    if (!is_set("UCX_DEBUG_SIGNO")) set_text("UCX_DEBUG_SIGNO", "0");
}

static void set_address(const char *address) {
    set_text("LIBDDP_ADDRESS", address);
    int brackets = *address == '[';
    int length = (int)(strrchr(address, ':') - address) - 2 * brackets;
    char host[256];
    snprintf(host, sizeof host, "%.*s", length, address + brackets);
    set_text("MASTER_ADDR", host);
}

void environment_set_for_job(const launch_plan *plan, const roster *roll) {
    drop_torchelastic_variables();
    switch_off_ucx_hooks();
    set_text("LIBDDP_JOB", roll->name);
    set_number("LIBDDP_GENERATION", roll->generation);
    if (!is_set("LIBDDP_TOKEN")) set_text("LIBDDP_TOKEN", roll->token);
    set_text("MASTER_ADDR", "127.0.0.1");
    if (plan->nodes.count > 1) set_address(plan->nodes.address);
    set_number("MASTER_PORT", roll->port);
    set_number("WORLD_SIZE", roll->world_size);
    set_number("LOCAL_WORLD_SIZE", plan->ranks);
    set_number("ROLE_WORLD_SIZE", roll->world_size);
    set_number("GROUP_RANK", plan->nodes.rank);
    set_number("GROUP_WORLD_SIZE", plan->nodes.count > 1 ? plan->nodes.count : 1);
    if (!is_set("OMP_NUM_THREADS")) {
        int share = cpus_usable() / plan->ranks;
        set_number("OMP_NUM_THREADS", share > 0 ? share : 1);
    }
    /* Python would hold back what it writes to our pipes. */
    if (plan->tag && !getenv("PYTHONUNBUFFERED")) set_number("PYTHONUNBUFFERED", 1);
}

void environment_set_for_rank(int rank, int local_rank) {
    set_number("RANK", rank);
    set_number("LOCAL_RANK", local_rank);
    set_number("ROLE_RANK", rank);
}

void environment_set_for_liaison(void) {
    switch_off_ucx_hooks();
    set_number("LIBDDP_SPIN", 0);
    unsetenv("LIBDDP_GENERATION");
    unsetenv("LIBDDP_TIMELINE"); /* the files are the ranks' */
    /* Without a name, launchers on one machine would be taken for the spawners of two jobs. */
    if (!is_set("LIBDDP_JOB")) set_text("LIBDDP_JOB", "ddp run");
}
