#include "fuzz.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/status.h"
#include "scripted_network.h"

void fuzz_fail(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: %s does not hold. Last message: %s\n", file, line, condition,
            status_message());
    abort();
}

void require_printable(const char *text) {
    for (; *text; text++) REQUIRE((unsigned char)*text >= ' ' && *text != 0x7F);
}

void require_fit_to_show(ddp_status status) {
    REQUIRE(status == DDP_OK || status >= DDP_ERROR_ARGUMENT);
    if (status != DDP_OK) require_printable(status_message());
}

char *fuzz_text(const uint8_t *data, size_t size) {
    char *text = calloc(size + 1, 1);
    REQUIRE(text);
    return memcpy(text, data, size);
}

void fuzz_with_variables(const uint8_t *data, size_t size, void (*body)(void)) {
    enum { MOST_VARIABLES = 32 };
    char *text = fuzz_text(data, size), *rest = text;
    char *variables[MOST_VARIABLES + 1] = {0};
    /* A copy each, so that reading past the end of one is seen. */
    for (int i = 0; i < MOST_VARIABLES && rest; i++) variables[i] = strdup(strsep(&rest, "\n"));
    char **original = environ;
    environ = variables;
    body();
    environ = original;
    for (int i = 0; i < MOST_VARIABLES; i++) free(variables[i]);
    free(text);
}

static ddp_status open_nothing(void *user, const network_choice *network, const void **address,
                               size_t *bytes) {
    (void)user;
    require_printable(network->interfaces);
    *address = "here";
    *bytes = 4;
    return DDP_OK;
}

static void require_usable(const job_member *members, int own_rank) {
    for (int rank = 0; rank < FUZZ_SIZE; rank++) {
        const job_member *next = &members[rank];
        require_printable(next->host);
        REQUIRE(next->host_id >= 0 && next->host_id <= rank &&
                members[next->host_id].host_id == next->host_id);
        if (next->host_id != members[own_rank].host_id) {
            REQUIRE(next->address && next->address_bytes <= NETWORK_ADDRESS_CAPACITY);
        } else {
            REQUIRE(rank == own_rank || next->memory_fd >= 0);
        }
    }
}

void fuzz_join(int rank, ddp_status (*side)(const exchange *)) {
    const settings config = {.timeout = 1e6,
                             .late_warning = INFINITY,
                             .token = "",
                             .interface = "",
                             .host_ranks = FUZZ_SIZE};
    const meeting plan = {.way = rank == 0 ? MEET_AT_ADDRESS : MEET_BY_LAUNCHER,
                          .self = {.version = WIRE_VERSION,
                                   .job = FUZZ_JOB,
                                   .rank = rank,
                                   .size = FUZZ_SIZE,
                                   .nonce = 1},
                          .location = FUZZ_LOCATION,
                          .config = &config,
                          .address = {"127.0.0.1", 1},
                          .ports = {1},
                          .port_count = rank == 0,
                          .remedy = ""};
    job made = {.size = FUZZ_SIZE, .members = calloc(FUZZ_SIZE, sizeof(job_member))};
    REQUIRE(made.members);
    for (int i = 0; i < FUZZ_SIZE; i++) made.members[i].memory_fd = -1;
    waiter wait = waiter_start(&(ddp_comm_options){0}, &config);
    uint64_t ticket = 0;
    ddp_status status =
        side(&(exchange){&plan, &wait, STDERR_FILENO, &(network_opener){.open = open_nothing},
                         made.members, &ticket});
    require_fit_to_show(status);
    if (status == DDP_OK) require_usable(made.members, rank);
    for (int i = 0; i < FUZZ_SIZE; i++) {
        if (made.members[i].memory_fd >= 0) close(made.members[i].memory_fd);
    }
    job_free(&made);
    script_end();
}
