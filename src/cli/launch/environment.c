#include "launch/environment.h"

#include <errno.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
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

/* Asks for all interfaces, as torch's store will. The socket never listens. */
static int find_free_port(void) {
    struct sockaddr_in address = {.sin_family = AF_INET};
    socklen_t size = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, size) != 0 ||
        getsockname(fd, (struct sockaddr *)&address, &size) != 0) {
        give_up("cannot find a free port: %s. Name one with --port.", strerror(errno));
    }
    close(fd);
    return ntohs(address.sin_port);
}

const char *environment_set_for_job(const launch_plan *plan) {
    static char job_name[33];
    uint64_t bits[2];
    if (getrandom(bits, sizeof bits, 0) != sizeof bits) {
        give_up("cannot draw a name for the job: %s.", strerror(errno));
    }
    snprintf(job_name, sizeof job_name, "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);

    drop_torchelastic_variables();
    set_text("LIBDDP_JOB", job_name);
    set_text("MASTER_ADDR", "127.0.0.1");
    set_number("MASTER_PORT", plan->port ? plan->port : find_free_port());
    set_number("WORLD_SIZE", plan->ranks);
    set_number("LOCAL_WORLD_SIZE", plan->ranks);
    set_number("ROLE_WORLD_SIZE", plan->ranks);
    set_number("GROUP_RANK", 0);
    set_number("GROUP_WORLD_SIZE", 1);
    if (!is_set("OMP_NUM_THREADS")) {
        int share = cpus_usable() / plan->ranks;
        set_number("OMP_NUM_THREADS", share > 0 ? share : 1);
    }
    /* Python would hold back what it writes to our pipes. */
    if (plan->tag && !getenv("PYTHONUNBUFFERED")) set_number("PYTHONUNBUFFERED", 1);
    return job_name;
}

void environment_set_for_rank(int rank) {
    set_number("RANK", rank);
    set_number("LOCAL_RANK", rank);
    set_number("ROLE_RANK", rank);
}
