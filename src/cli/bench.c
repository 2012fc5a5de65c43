#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/measure.h"
#include "bench/report.h"
#include "bench/tune.h"
#include "bench/workload.h"
#include "commands.h"
#include "launch/launch.h"
#include "messages.h"
#include "options.h"

enum { RANKS, COLLECTIVE, DTYPE, MEMORY, SIZES, CALLS, FORMAT, TUNE, OPTION_COUNT };
enum { MOST_SIZES = 256, MOST_SIZE_BITS = 40, MOST_CALLS = 10000000 };

/* In the order of collective_kind, whose last entries then repeat with counts. */
static const char *const collectives[] = {
    "allreduce",      "reduce",   "broadcast", "barrier",  "pingpong",   "allgather",
    "reduce_scatter", "gather",   "scatter",   "alltoall", "allgatherv", "reduce_scatterv",
    "gatherv",        "scatterv", "alltoallv", NULL};
static const char *const memories[] = {"shared", "private", "buckets", NULL};
static const char *const formats[] = {"table", "csv", "json", NULL};

typedef struct {
    size_t bytes[MOST_SIZES];
    int count;
} size_list;

static ddp_dtype parse_dtype(const cli_option *option) {
    const char *names[32] = {NULL};
    for (int i = 0; i < 31; i++) names[i] = ddp_dtype_name(DDP_FLOAT32 + i);
    return DDP_FLOAT32 + option_choice(option, names);
}

static void parse_sizes(const char *list, ddp_dtype dtype, size_list *sizes) {
    static const char units[] = "KMG";
    for (const char *text = list;; text++) {
        char *end = NULL;
        unsigned long long number = strtoull(text, &end, 10);
        const char *unit = *end ? strchr(units, *end) : NULL;
        int shift = unit ? 10 * (int)(unit - units + 1) : 0;
        if (unit) end++;
        if (!isdigit((unsigned char)*text) || (*end && *end != ',') ||
            number > 1ULL << (MOST_SIZE_BITS - shift) || sizes->count == MOST_SIZES) {
            usage_error("--sizes is \"%s\". Give at most %d sizes up to 1024G, such as 8,4K,25M.",
                        list, MOST_SIZES);
        }
        size_t bytes = (size_t)number << shift;
        if (bytes % ddp_dtype_size(dtype) != 0) {
            usage_error("--sizes has %zu. Give multiples of %zu, the size of one %s.", bytes,
                        ddp_dtype_size(dtype), ddp_dtype_name(dtype));
        }
        sizes->bytes[sizes->count++] = bytes;
        text = end;
        if (!*text) return;
    }
}

static bench_request parse_request(const cli_option *options) {
    int chosen = option_choice(&options[COLLECTIVE], collectives);
    bool with_counts = chosen > ALLTOALL;
    bench_request request = {
        .collective = (collective_kind)(with_counts ? ALLGATHER + chosen - ALLTOALL - 1 : chosen),
        .with_counts = with_counts,
        .collective_name = options[COLLECTIVE].value,
        .memory = (memory_kind)option_choice(&options[MEMORY], memories),
        .memory_name = options[MEMORY].value,
        .dtype = parse_dtype(&options[DTYPE]),
        .format = (format_kind)option_choice(&options[FORMAT], formats),
        .calls = options[CALLS].value ? option_integer(&options[CALLS], 1, MOST_CALLS) : 0};
    bool is_float = strstr(options[DTYPE].value, "float") != NULL;
    if (request.memory == MEMORY_BUCKETS && (request.collective != ALLREDUCE || !is_float)) {
        usage_error("--memory buckets needs --collective allreduce and a floating-point --dtype.");
    }
    return request;
}

/* Runs this command again on each rank, without -n. */
static int launch_ranks(const cli_option *options) {
    char self[PATH_MAX] = "";
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0) {
        give_up("cannot find this program: %s. Use `ddp run -n N ddp bench`.", strerror(errno));
    }
    char *command[2 * OPTION_COUNT + 3] = {self, "bench"};
    for (int i = 0, words = 2; i < OPTION_COUNT; i++) {
        if (i == RANKS || !options[i].value) continue;
        command[words++] = (char *)options[i].name;
        command[words++] = (char *)options[i].value;
    }
    return launch(
        &(launch_plan){.command = command,
                       .ranks = (int)option_integer(&options[RANKS], 1, LAUNCH_MOST_RANKS),
                       .pin = true,
                       .grace = 2,
                       .kill_after = 2});
}

static int run_as_rank(const bench_request *request, const size_list *sizes) {
    ddp_comm *comm = NULL;
    require_ok(ddp_comm_create(NULL, &comm));
    int ranks = ddp_comm_size(comm);
    bool reports = ddp_comm_rank(comm) == 0;
    if (request->collective == PINGPONG && ranks < 2) {
        usage_error("--collective pingpong needs two ranks or more. Add -n 2.");
    }
    if (reports) report_begin(request, comm);
    for (int i = 0; i < sizes->count; i++) {
        bench_row row = measure(request, comm, sizes->bytes[i]);
        if (reports) report_row(request, ranks, &row, i == sizes->count - 1);
    }
    require_ok(ddp_comm_destroy(comm));
    return 0;
}

int command_bench(char **arguments) {
    messages_set_speaker("ddp bench");
    cli_option options[OPTION_COUNT] = {
        [RANKS] = {"--ranks", 'n', "N", "Start N ranks, each bound to its share of the CPUs.",
                   NULL},
        [COLLECTIVE] = {"--collective", 0, "NAME", "One of those listed below.", "allreduce"},
        [DTYPE] = {"--dtype", 0, "NAME", "float32/64/16, bfloat16, int8/32/64 or uint8.",
                   "float32"},
        [MEMORY] = {"--memory", 0, "KIND", "shared, private, or buckets for a whole gradient step.",
                    "shared"},
        [SIZES] = {"--sizes", 0, "LIST", "Bytes in one rank's block; K, M, G are powers of 1024.",
                   "8,64,512,4K,64K,256K,1M,4M,25M"},
        [CALLS] = {"--calls", 0, "N", "Timed calls per size, in place of about 0.2 s' worth.",
                   NULL},
        [FORMAT] = {"--format", 0, "NAME", "table, csv or json.", "table"},
        [TUNE] = {"--tune", 0, "FILE", "Measure the thresholds between algorithms, and save them.",
                  NULL},
    };
    cli_syntax syntax = {
        .introduction =
            "Usage: ddp bench [-n N] [OPTIONS]\n\n"
            "Measures a collective's latency, bus bandwidth and traffic, and checks its\n"
            "results. Without -n this process is one rank of whatever launcher started it.\n",
        .closing =
            "Collectives: allreduce, reduce, broadcast, barrier, allgather, reduce_scatter,\n"
            "gather, scatter, alltoall; the last five with a v at the end for their forms with\n"
            "counts; and pingpong, a round trip between the first and the last rank.\n\n"
            "Examples:\n"
            "  ddp bench -n 2\n"
            "  ddp bench -n 4 --memory private --sizes 4K,1M --format csv\n"
            "  mpirun -n 8 ddp bench --collective broadcast\n",
        .options = options,
        .option_count = OPTION_COUNT};
    options_parse(&syntax, arguments);
    bench_request request = parse_request(options);
    if (options[TUNE].value && (request.collective != ALLREDUCE || request.format != FORMAT_TABLE))
        usage_error(
            "--tune times an allreduce and prints tables. Leave out --collective and --format.");
    size_list sizes = {0};
    parse_sizes(options[SIZES].value, request.dtype, &sizes);
    if (request.collective == BARRIER) sizes = (size_list){.count = 1};

    /* Once here, in place of once from each rank. */
    require_ok(ddp_get_info(&(ddp_info){.struct_size = sizeof(ddp_info)}));
    if (options[RANKS].value) return launch_ranks(options);
    if (!options[TUNE].value) return run_as_rank(&request, &sizes);
    tune(&request, options[TUNE].value);
    return 0;
}
