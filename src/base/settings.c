#include "base/settings.h"

#include <locale.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/limits.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"

typedef struct {
    bool (*parse)(const char *text, void *field);
    const char *expected;
} setting_type;

static bool parse_seconds(const char *text, void *field) {
    /* The host may have chosen a locale with a decimal comma. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return false;
    char *end = NULL;
    double seconds = strtod_l(text, &end, plain);
    freelocale(plain);
    *(double *)field = seconds;
    return end != text && *end == '\0' && isfinite(seconds) && seconds >= 0;
}

static bool parse_positive_seconds(const char *text, void *field) {
    return parse_seconds(text, field) && *(double *)field > 0;
}

static bool parse_bytes(const char *text, void *field) {
    static const char units[] = "KMG";
    char digits[24];
    size_t length = strlen(text);
    if (length >= sizeof digits) return false;
    const char *unit = strchr(units, text[length - 1]);
    int shift = unit ? 10 * (int)(unit - units + 1) : 0;
    text_copy(digits, unit ? length : length + 1, text);
    int64_t number = 0;
    if (!text_to_integer(digits, 1, INT64_MAX >> shift, &number)) return false;
    *(size_t *)field = (size_t)number << shift;
    return true;
}

static bool parse_optional_bytes(const char *text, void *field) {
    *(size_t *)field = 0;
    return !*text || parse_bytes(text, field);
}

/* Of an enum whose values count from 0. The names end with NULL. */
static bool parse_choice(const char *text, const char *const *names, void *field) {
    for (int choice = 0; names[choice]; choice++) {
        if (strcmp(text, names[choice]) != 0) continue;
        memcpy(field, &choice, sizeof choice);
        return true;
    }
    return false;
}

_Static_assert(sizeof(ddp_log_level) == sizeof(int) && sizeof(algorithm_choice) == sizeof(int) &&
                   sizeof(transport_choice) == sizeof(int),
               "parse_choice writes an int");

static const char *const level_names[] = {"off", [DDP_LOG_WARNING] = "warning",
                                          [DDP_LOG_DEBUG] = "debug", NULL};
static const char *const algorithm_names[] = {"auto", "latency", "bandwidth", NULL};
static const char *const transport_names[] = {"auto", "tcp", "ucx", NULL};

const char *algorithm_name(algorithm_choice choice) { return algorithm_names[choice]; }
const char *transport_name(transport_choice choice) { return transport_names[choice]; }

static bool parse_log_level(const char *text, void *field) {
    return parse_choice(text, level_names, field);
}

static bool parse_algorithm(const char *text, void *field) {
    return parse_choice(text, algorithm_names, field);
}

static bool parse_transport(const char *text, void *field) {
    return parse_choice(text, transport_names, field);
}

static bool parse_ports(const char *text, void *field) {
    *(port_range *)field = (port_range){0};
    if (!*text) return true;
    char digits[8];
    size_t length = strcspn(text, "-");
    if (!text[length] || length >= sizeof digits) return false;
    text_copy(digits, length + 1, text);
    int64_t first = 0;
    int64_t last = 0;
    if (!text_to_integer(digits, 1, 65535, &first)) return false;
    if (!text_to_integer(text + length + 1, first, 65535, &last)) return false;
    *(port_range *)field = (port_range){(int32_t)first, (int32_t)last};
    return true;
}

static bool parse_host_ranks(const char *text, void *field) {
    int64_t number = 0;
    if (!text_to_integer(text, 1, LIMIT_HOST_RANKS, &number)) return false;
    *(int32_t *)field = (int32_t)number;
    return true;
}

static bool parse_shared_servers(const char *text, void *field) {
    int64_t number = SHARED_SERVERS_AUTO;
    if (strcmp(text, "auto") != 0 && !text_to_integer(text, 0, LIMIT_RANKS, &number)) return false;
    *(int32_t *)field = (int32_t)number;
    return true;
}

static bool parse_hosts(const char *text, void *field) {
    int64_t number = 0;
    if (!text_to_integer(text, 1, LIMIT_RANKS, &number)) return false;
    *(size_t *)field = (size_t)number;
    return true;
}

static bool parse_history(const char *text, void *field) {
    int64_t number = 0;
    if (!text_to_integer(text, 1, LIMIT_HISTORY, &number)) return false;
    *(size_t *)field = (size_t)number;
    return true;
}

static bool parse_switch(const char *text, void *field) {
    *(bool *)field = strcmp(text, "on") == 0;
    return *(bool *)field || strcmp(text, "off") == 0;
}

static bool parse_text(const char *text, void *field) {
    *(const char **)field = text;
    return true;
}

static const setting_type seconds = {parse_seconds, "a number of seconds, 0 or more, such as 0.5"};
static const setting_type positive_seconds = {parse_positive_seconds,
                                              "a number of seconds above 0, such as 600"};
static const setting_type bytes = {
    parse_bytes, "a whole number above 0, with K, M or G if you like, such as 8M"};
static const setting_type optional_bytes = {
    parse_optional_bytes, "a whole number above 0, with K or M if you like, such as 64K"};
static const setting_type log_level = {parse_log_level, "off, warning or debug"};
static const setting_type algorithm = {parse_algorithm, "auto, latency or bandwidth"};
static const setting_type transport = {parse_transport, "auto, tcp or ucx"};
static const setting_type ports = {parse_ports, "a range of ports, such as 40000-40999"};
static const setting_type host_ranks = {parse_host_ranks, "a whole number from 1 to 1024"};
static const setting_type shared_servers = {parse_shared_servers, "auto, or a number of ranks"};
static const setting_type hosts = {parse_hosts, "a whole number from 1 to 16384"};
static const setting_type history = {parse_history, "a whole number from 1 to 16777216"};
static const setting_type on_or_off = {parse_switch, "on or off"};
static const setting_type any_text = {parse_text, "text"};
static const setting_type secret = {parse_text, "text"};

static const struct {
    const char *name;
    const char *default_value;
    const setting_type *type;
    size_t field;
    const char *meaning;
} table[] = {
    {"LIBDDP_TIMEOUT", "600", &positive_seconds, offsetof(settings, timeout),
     "Seconds that joining or an operation may go without progress before it fails."},
    {"LIBDDP_LATE_WARNING", "60", &positive_seconds, offsetof(settings, late_warning),
     "Seconds of waiting after which one warning names the ranks that are late."},
    {"LIBDDP_HEARTBEAT", "30", &positive_seconds, offsetof(settings, heartbeat),
     "Seconds without an answer from another host after which its ranks count as lost."},
    {"LIBDDP_DRIFT_CHECK", "on", &on_or_off, offsetof(settings, checks_drift),
     "Whether each step compares a sample of the parameters between the ranks: on or off."},
    {"LIBDDP_HISTORY", "1024", &history, offsetof(settings, history),
     "How many of its last operations a rank remembers, for errors and the timeline."},
    {"LIBDDP_TIMELINE", "", &any_text, offsetof(settings, timeline),
     "A folder to which each rank writes its timeline, after a failure and at its end."},
    {"LIBDDP_SPIN", "0.0005", &seconds, offsetof(settings, spin),
     "Seconds that a waiting thread spins before it sleeps. It yields if ranks outnumber CPUs."},
    {"LIBDDP_BUCKET_BYTES", "8M", &bytes, offsetof(settings, bucket_bytes),
     "Size of a gradient bucket, in bytes or with K, M or G. Must be equal on all ranks."},
    {"LIBDDP_KERNELS", "auto", &any_text, offsetof(settings, kernels),
     "CPU kernels: auto, scalar, avx2, avx512 or neon. All give the same bits."},
    {"LIBDDP_LOG", "warning", &log_level, offsetof(settings, log_level),
     "What is logged: off, warning or debug."},
    {"LIBDDP_ADDRESS", "", &any_text, offsetof(settings, address),
     "host:port at which the ranks meet, in place of the launcher's choice."},
    {"LIBDDP_JOB", "", &any_text, offsetof(settings, job),
     "A name that keeps this job's ranks apart from other jobs'. ddp run sets it."},
    {"LIBDDP_GENERATION", "", &any_text, offsetof(settings, generation),
     "Keeps a restarted job's ranks apart from those that went before. ddp run sets it."},
    {"LIBDDP_TOKEN", "", &secret, offsetof(settings, token),
     "A secret that every rank must prove that it has in order to join. ddp run sets it."},
    {"LIBDDP_TRANSPORT", "auto", &transport, offsetof(settings, transport),
     "Between hosts: tcp, ucx, or auto, which is ucx if all have it and InfiniBand or RoCE."},
    {"LIBDDP_INTERFACE", "", &any_text, offsetof(settings, interface),
     "The network interface between hosts, such as eth0, in place of one that is found to work."},
    {"LIBDDP_PORTS", "", &ports, offsetof(settings, ports),
     "A range such as 40000-40999 for every TCP port that libddp or UCX chooses to listen on."},
    {"LIBDDP_BBR", "off", &on_or_off, offsetof(settings, keeps_bbr),
     "on keeps BBR where it is the system's congestion control. off takes CUBIC or Reno there."},
    {"LIBDDP_HOST_RANKS", "1024", &host_ranks, offsetof(settings, host_ranks),
     "At most this many ranks of a machine count as one host. 1 sends everything over the "
     "network."},
    {"LIBDDP_ALGORITHM", "auto", &algorithm, offsetof(settings, algorithm),
     "Between hosts: auto, or latency or bandwidth wherever it applies. Equal on all ranks."},
    {"LIBDDP_SERVERS", "", &any_text, offsetof(settings, servers),
     "The dedicated servers, each host:port or @name, with commas between. ddp run may set it."},
    {"LIBDDP_SHARED_SERVERS", "auto", &shared_servers, offsetof(settings, shared_servers),
     "How many ranks also run a parameter server. auto: all, unless there are dedicated ones."},
    {"LIBDDP_INLINE_BYTES", "", &optional_bytes, offsetof(settings, thresholds.inline_bytes),
     "On a host: the largest block that travels in a mailbox, 16K at most. Equal on all ranks."},
    {"LIBDDP_LATENCY_BYTES", "", &optional_bytes, offsetof(settings, thresholds.latency_bytes),
     "Between hosts: the largest reduction that is not pipelined, 1M at most. Equal on all ranks."},
    {"LIBDDP_PIECE_BYTES", "", &optional_bytes, offsetof(settings, thresholds.piece_bytes),
     "Between hosts: the largest piece of a pipelined operation. Equal on all ranks."},
    {"LIBDDP_DIRECT_HOSTS", "64", &hosts, offsetof(settings, thresholds.direct_hosts),
     "Beyond this many hosts, large operations go through relays. Equal on all ranks."},
    {"LIBDDP_UCX_LIBRARY", "", &any_text, offsetof(settings, ucx_library),
     "Path of the libucp.so.0 to load, in place of the process's or the system's."},
    {"LIBDDP_CUDA_LIBRARY", "", &any_text, offsetof(settings, cuda_library),
     "Path of the libcuda.so.1 to load, in place of the process's or the system's."},
    {"LIBDDP_NCCL_LIBRARY", "", &any_text, offsetof(settings, nccl_library),
     "Path of the libnccl.so.2 to load, in place of the process's, pip's or the system's."},
    {"LIBDDP_LIBRARY", "", &any_text, offsetof(settings, library),
     "Path of the libddp.so.1 that the Python package loads in place of its own."},
};

int32_t settings_count(void) { return (int32_t)(sizeof table / sizeof *table); }

static const char *text_of(int32_t index) {
    const char *value = getenv(table[index].name);
    return value && *value ? value : NULL;
}

ddp_setting settings_describe(int32_t index) {
    const char *value = text_of(index);
    return (ddp_setting){.struct_size = sizeof(ddp_setting),
                         .name = table[index].name,
                         .value = value && table[index].type == &secret ? "(hidden)" : value,
                         .default_value = table[index].default_value,
                         .meaning = table[index].meaning};
}

ddp_status settings_read(settings *out) {
    for (int32_t i = 0; i < settings_count(); i++) {
        const char *text = text_of(i);
        if (!text) text = table[i].default_value;
        if (table[i].type->parse(text, (char *)out + table[i].field)) continue;
        char shown[64];
        text_copy_printable(shown, sizeof shown, text);
        return status_fail(DDP_ERROR_SETTING, "%s is \"%s\". Set it to %s.", table[i].name, shown,
                           table[i].type->expected);
    }
    return DDP_OK;
}

static bool is_known(const char *name) {
    for (int32_t i = 0; i < settings_count(); i++) {
        if (strcmp(name, table[i].name) == 0) return true;
    }
    return false;
}

void settings_warn_of_unknown(void) {
    static const char prefix[] = "LIBDDP_";
    for (char **entry = environ; entry && *entry; entry++) {
        if (strncmp(*entry, prefix, sizeof prefix - 1) != 0) continue;
        char name[64];
        text_copy_printable(name, sizeof name, *entry);
        name[strcspn(name, "=")] = '\0';
        if (is_known(name)) continue;
        log_write(DDP_LOG_WARNING, "%s is not a setting and is ignored. `ddp info` lists them.",
                  name);
    }
}
