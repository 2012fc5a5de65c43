#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "commands.h"
#include "doctor/findings.h"
#include "doctor/surroundings.h"
#include "messages.h"
#include "nodes.h"

enum { SUM_COUNT = 1 << 18 };

typedef struct examination {
    ddp_comm *world;
    ddp_comm *neighbours; /* the ranks of this host */
    ddp_call_options patient;
    int hosts;
    int own_host;
    int *ranks_on; /* by host */
    pair *pairs;   /* likewise */
    host_facts facts;
} examination;

static bool fails(const examination *self, const char *what, ddp_status status) {
    if (status == DDP_OK) return false;
    show("PROBLEM on %s: %s: %s", self->facts.name, what, ddp_last_error());
    return true;
}

/* In the library's memory, as gradients are. */
static bool sums_rightly(const examination *self, ddp_comm *comm, const char *what) {
    void *memory = NULL;
    if (fails(self, what, ddp_mem_alloc(comm, SUM_COUNT * sizeof(int32_t), NULL, &memory))) {
        ddp_comm_abort(comm, "it has no memory for the test.");
        return false;
    }
    int32_t *values = memory;
    int32_t size = ddp_comm_size(comm), rank = ddp_comm_rank(comm);
    for (int i = 0; i < SUM_COUNT; i++) values[i] = rank + i % 251;
    bool is_right = !fails(
        self, what, ddp_allreduce(comm, values, values, SUM_COUNT, DDP_INT32, DDP_SUM, NULL, NULL));
    for (int i = 0; i < SUM_COUNT && is_right; i++) {
        is_right = values[i] == size * (size - 1) / 2 + size * (i % 251);
        if (!is_right) show("PROBLEM on %s: %s: the result is wrong.", self->facts.name, what);
    }
    ddp_mem_free(memory);
    return is_right;
}

static bool survey_hosts(examination *self) {
    int size = ddp_comm_size(self->world), local_count = 0;
    self->own_host = ddp_comm_host(self->world, ddp_comm_rank(self->world));
    self->ranks_on = allocate(size, sizeof(int));
    int32_t *local = allocate(size, sizeof *local), *firsts = allocate(size, sizeof *firsts);
    for (int rank = 0; rank < size; rank++) {
        int host = ddp_comm_host(self->world, rank);
        if (self->ranks_on[host]++ == 0) firsts[self->hosts++] = rank;
        if (host == self->own_host) local[local_count++] = rank;
    }
    self->pairs = allocate(self->hosts, sizeof(pair));
    for (int host = 0, own = self->own_host; host < self->hosts; host++) {
        self->pairs[host] =
            (pair){.world = self->world,
                   .ours = &self->facts,
                   .ranks = {firsts[host < own ? host : own], firsts[host < own ? own : host]}};
    }
    ddp_status status = ddp_comm_subset(self->world, local, local_count, &self->neighbours);
    free(local);
    free(firsts);
    return !fails(self, "meeting this host's ranks", status);
}

static void add_row(findings *found, int host, const path_result *row) {
    for (int other = 0; other < found->hosts; other++)
        findings_add_path(found, host, other, &row[other]);
}

/* On rank 0. Returns the number of problems. `row` comes with its own results. */
static int32_t collect_and_report(const examination *self, path_result *row) {
    findings found = {.pairs = self->pairs, .hosts = self->hosts};
    for (int host = 0; host < self->hosts; host++)
        findings_add_host(&found, host, self->ranks_on[host]);
    add_row(&found, 0, row);
    for (int host = 1; host < self->hosts; host++) {
        ddp_comm *comm = self->pairs[host].comm;
        if (!comm) continue;
        if (fails(self, "collecting a host's results",
                  ddp_recv(comm, row, self->hosts * sizeof *row, DDP_UINT8, 1, 0, NULL,
                           &self->patient, NULL))) {
            found.problems++;
        } else {
            add_row(&found, host, row);
        }
    }
    findings_close(&found);
    for (int host = 1; host < self->hosts; host++) {
        ddp_comm *comm = self->pairs[host].comm;
        if (comm) ddp_send(comm, &found.problems, 1, DDP_INT32, 1, 0, NULL, NULL);
    }
    return found.problems;
}

/* A host that cannot tell rank 0 reports by itself. */
static int32_t hand_in(const examination *self, const path_result *row) {
    ddp_comm *comm = self->pairs[0].comm;
    int32_t problems = 1;
    if (comm &&
        ddp_send(comm, row, self->hosts * sizeof *row, DDP_UINT8, 0, 0, &self->patient, NULL) ==
            DDP_OK &&
        ddp_recv(comm, &problems, 1, DDP_INT32, 0, 0, NULL, &self->patient, NULL) == DDP_OK) {
        return problems;
    }
    show("host %d (%s) cannot report to rank 0. It found:", self->own_host, self->facts.name);
    findings found = {.pairs = self->pairs, .hosts = self->hosts};
    for (int other = 0; other < self->hosts; other++) {
        bool is_lower = other < self->own_host;
        if (row[other].verdict == PATH_WORKS) continue;
        findings_add_path(&found, is_lower ? other : self->own_host,
                          is_lower ? self->own_host : other, &row[other]);
    }
    return 1;
}

static int32_t test_pairs(examination *self) {
    self->pairs[self->own_host].theirs = self->facts;
    pairs_test(self->pairs, self->hosts, self->own_host, &self->patient);
    path_result *row = allocate(self->hosts, sizeof *row);
    for (int host = 0; host < self->hosts; host++) row[host] = self->pairs[host].result;
    int32_t problems = self->own_host == 0 ? collect_and_report(self, row) : hand_in(self, row);
    free(row);
    for (int host = 0; host < self->hosts; host++) ddp_comm_destroy(self->pairs[host].comm);
    return problems;
}

static bool examine(examination *self, double timeout) {
    if (!survey_hosts(self)) return false;
    self->patient = (ddp_call_options){.struct_size = sizeof self->patient,
                                       .timeout_seconds = 5 * timeout + self->hosts};
    self->facts.has_shared_memory = sums_rightly(self, self->neighbours, "a sum in shared memory");
    int32_t problems = ddp_comm_rank(self->neighbours) == 0 ? test_pairs(self) : 0;
    if (!self->facts.has_shared_memory ||
        fails(self, "waiting for this host's first rank",
              ddp_broadcast(self->neighbours, &problems, &problems, 1, DDP_INT32, 0, &self->patient,
                            NULL)) ||
        problems > 0) {
        return false;
    }
    /* Only now does every rank use the network. */
    if (!sums_rightly(self, self->world, "a sum over all ranks") ||
        fails(self, "the last barrier", ddp_barrier(self->world, NULL, NULL)))
        return false;
    if (ddp_comm_size(self->world) == 1)
        show("note: this is one rank. To test a job, start `ddp doctor` with its launcher.");
    if (ddp_comm_rank(self->world) == 0) show("No problems found.");
    return true;
}

/* Each pair that fails would warn with its history, and bury the report. */
static void log_only_details(void *user, ddp_log_level level, const char *message) {
    (void)user;
    if (level == DDP_LOG_DEBUG) complain("%s", message);
}

int command_doctor(char **arguments) {
    messages_set_speaker("ddp doctor");
    enum { TIMEOUT = NODE_OPTION_COUNT, OPTION_COUNT };
    cli_option options[OPTION_COUNT] = {
        [TIMEOUT] = {"--timeout", 0, "SECONDS", "How long to wait for a rank or a host.", "30"}};
    nodes_declare(options);
    static const cli_hint hints[] = {{"-n", "Write ddp run -n N ddp doctor."}, {0}};
    cli_syntax syntax = {
        .introduction =
            "Usage: ddp doctor [OPTIONS]\n\n"
            "Joins as a job would, tests every pair of hosts, and says what is wrong and what\n"
            "to do. Start it with the job's launcher, or once on each host with --nnodes.\n",
        .closing = "Examples:\n"
                   "  srun -N 4 ddp doctor\n"
                   "  ddp doctor --nnodes 2 --node-rank 0 --address node0:29400\n",
        .options = options,
        .option_count = OPTION_COUNT,
        .hints = hints};
    options_parse(&syntax, arguments);
    node_choice nodes = nodes_read(options);
    const ddp_comm_options joining = {.struct_size = sizeof joining,
                                      .set = nodes.count ? DDP_COMM_SET_RANK : 0,
                                      .rank = nodes.rank,
                                      .size = nodes.count,
                                      .address = nodes.address,
                                      .timeout_seconds = option_seconds(&options[TIMEOUT])};
    if (joining.timeout_seconds == 0) usage_error("give a --timeout above 0.");
    /* Without a name, ranks with different parents on one machine could pass for two jobs. */
    if (nodes.count) setenv("LIBDDP_JOB", "ddp doctor", 0);

    examination self = {0};
    gethostname(self.facts.name, sizeof self.facts.name - 1);
    ddp_status status = ddp_comm_create(&joining, &self.world);
    if (fails(&self, "cannot join", status)) {
        /* This timeout is rank 0's list of the missing, so rank 0 is within reach. */
        bool lacks_others = strstr(ddp_last_error(), "Joining timed out on rank") != NULL;
        surroundings_describe();
        if (lacks_others) {
            show("  Rank 0 is within reach. The output of the ranks named above says what stops "
                 "them.");
        } else if (status == DDP_ERROR_TIMEOUT) {
            surroundings_try_rank_0(nodes.address);
        }
        return 1;
    }
    ddp_set_log_callback(log_only_details, NULL);
    bool is_healthy = examine(&self, joining.timeout_seconds);
    ddp_comm_destroy(self.neighbours);
    ddp_comm_destroy(self.world);
    free(self.pairs);
    free(self.ranks_on);
    return !is_healthy;
}
