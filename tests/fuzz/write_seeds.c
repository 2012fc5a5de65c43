/* Writes each fuzzer's first inputs to corpus/NAME. The messages come from the library's own
 * writers, so they follow its format and version. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fuzz.h"

typedef struct {
    size_t length;
    unsigned char bytes[WIRE_CAPACITY];
} stream;

static void save(const char *fuzzer, const void *bytes, size_t length) {
    static int count;
    char path[64];
    snprintf(path, sizeof path, "corpus/%s", fuzzer);
    mkdir("corpus", 0777);
    mkdir(path, 0777);
    snprintf(path, sizeof path, "corpus/%s/seed-%d", fuzzer, count++);
    FILE *file = fopen(path, "wb");
    if (file && fwrite(bytes, 1, length, file) == length && fclose(file) == 0) return;
    perror(path);
    exit(1);
}

static void save_texts(const char *fuzzer, const char *const *texts) {
    for (; *texts; texts++) save(fuzzer, *texts, strlen(*texts));
}

static void append(stream *to, const void *bytes, size_t length) {
    memcpy(to->bytes + to->length, bytes, length);
    to->length += length;
}

/* In the form of script_add_rank. */
static void add(stream *to, const wire_message *message) {
    save("wire", message->bytes, message->length);
    size_t body = message->length - WIRE_HEADER_BYTES;
    append(to, (unsigned char[]){(unsigned char)wire_kind_of(message), (unsigned char)body}, 2);
    append(to, message->bytes + WIRE_HEADER_BYTES, body);
}

static void add_empty(stream *to, wire_kind kind) {
    wire_message message;
    wire_write_empty(&message, kind);
    add(to, &message);
}

static void add_guest(stream *to, int rank, bool is_local, bool spans_hosts) {
    stream said = {0};
    wire_message message;
    wire_write_greeting(&message, &(greeting){.version = WIRE_VERSION,
                                              .job = FUZZ_JOB,
                                              .rank = rank,
                                              .size = FUZZ_SIZE,
                                              .host = "node",
                                              .nonce = 10 + rank,
                                              .unreachable = FUZZ_LOCATION});
    add(&said, &message);
    add_empty(&said, WIRE_WHO_IS_LATE);
    wire_write_arrival(&message, &(arrival){.porter = is_local ? 0 : rank,
                                            .host_ranks = FUZZ_SIZE,
                                            .offer = {.families = FAMILY_ANY,
                                                      .route_count = !is_local,
                                                      .routes = {{.families = FAMILY_ANY}}}});
    add(&said, &message);
    wire_write_address(&message, &(job_member){.address = "there", .address_bytes = 5}, 0);
    if (spans_hosts) add(&said, &message);
    add_empty(&said, WIRE_RECEIVED);
    add_empty(&said, WIRE_FINISHED);
    append(
        to,
        (unsigned char[]){is_local, (unsigned char)said.length, (unsigned char)(said.length >> 8)},
        3);
    append(to, said.bytes, said.length);
}

static void save_join(bool spans_hosts) {
    stream guests = {0};
    add_guest(&guests, 1, true, spans_hosts);
    add_guest(&guests, 2, !spans_hosts, spans_hosts);
    save("root", guests.bytes, guests.length);

    stream root = {0};
    wire_message message;
    wire_write_number(&message, WIRE_WELCOME, 5);
    add(&root, &message);
    wire_write_late(&message, "rank 2");
    add(&root, &message);
    wire_write_network(&message, &(network_order){.root.interfaces = "eth0"}, false);
    if (spans_hosts) add(&root, &message);
    const job_member near = {
        .host = "node", .address = "there", .address_bytes = spans_hosts ? 5 : 0};
    job_member members[FUZZ_SIZE] = {near, near, near};
    members[2].host_id = spans_hosts ? 2 : 0;
    wire_write_members(&message, members, FUZZ_SIZE);
    add(&root, &message);
    for (int mates = spans_hosts ? 1 : 2; mates > 0; mates--) add_empty(&root, WIRE_MEMORIES);
    add_empty(&root, WIRE_DONE);
    save("member", root.bytes, root.length);
}

static void save_other_messages(void) {
    stream all = {0};
    wire_message message;
    wire_write_challenge(&message, FUZZ_JOB, &(wire_nonce){{1}});
    add(&all, &message);
    wire_write_proof(&message, &(wire_nonce){{2}}, &(digest){{3}});
    add(&all, &message);
    wire_write_failure(&message, DDP_ERROR_MISMATCH, "caf\xc3\xa9");
    add(&all, &message);
    wire_write_endpoints(&message, &(endpoint_list){1, {endpoint_make((ip_address){{0xFD}}, 80)}});
    add(&all, &message);

    /* Absent; then present, with its length. */
    stream replies = {2, {1, 0}};
    append(&replies, &(uint64_t){message.length}, 8);
    append(&replies, message.bytes, message.length);
    save("agent_store", replies.bytes, replies.length);
}

int main(void) {
    save_join(false);
    save_join(true);
    save_other_messages();
    save_texts("address",
               (const char *[]){"node-0.example:29400", "10.0.0.1:1", "[fd00::1]:65535",
                                "::ffff:1.2.3.4", "[fe80::1%lo]:80", "n[01-04,07]x[2],m2", NULL});
    save_texts(
        "launcher",
        (const char *[]){
            "RANK=1\n"
            "WORLD_SIZE=4\n"
            "LOCAL_WORLD_SIZE=2\n"
            "MASTER_ADDR=node\n"
            "MASTER_PORT=29500\n"
            "TORCHELASTIC_RUN_ID=a\n"
            "TORCHELASTIC_USE_AGENT_STORE=True",
            "RANK=0\nWORLD_SIZE=2\nMASTER_ADDR=::2\nMASTER_PORT=40001\nLIBDDP_PORTS=40000-40011",
            "RANK=0\nWORLD_SIZE=2\nMASTER_ADDR=::2\nMASTER_PORT=5\nLIBDDP_PORTS=1-9",
            "RANK=0\nWORLD_SIZE=2\nLIBDDP_ADDRESS=node:1\nLIBDDP_JOB=a\nLIBDDP_GENERATION=1",
            "OMPI_COMM_WORLD_RANK=0\nOMPI_COMM_WORLD_SIZE=2\nOMPI_COMM_WORLD_LOCAL_SIZE=1\n"
            "PMIX_NAMESPACE=a\nMASTER_ADDR=node",
            "PMI_RANK=1\nPMI_SIZE=2\nMPI_LOCALNRANKS=2\nPMI_FD=9",
            "SLURM_PROCID=1\nSLURM_STEP_NUM_TASKS=4\nSLURM_STEP_NUM_NODES=2\nSLURM_STEP_ID=0\n"
            "SLURM_STEP_NODELIST=n[01-02]\nRANK=1\nWORLD_SIZE=4",
            NULL});
    save_texts("settings",
               (const char *[]){"LIBDDP_BUCKET_BYTES=8589934591G", "LIBDDP_PORTS=1-65535",
                                "LIBDDP_TIMEOUT=1e3\nLIBDDP_OTHER=", NULL});
    for (int32_t i = 0; i < settings_count(); i++) {
        char line[128];
        ddp_setting setting = settings_describe(i);
        save("settings", line,
             (size_t)snprintf(line, sizeof line, "%s=%s", setting.name, setting.default_value));
    }
    return 0;
}
