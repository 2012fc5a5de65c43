/* The LIBDDP_* variables. One table feeds the parser, `ddp info` and the docs. */
#ifndef DDP_BASE_SETTINGS_H
#define DDP_BASE_SETTINGS_H

#include <stdbool.h>

#include "ddp_abi.h"

/* From `first` to `last`, or any port if both are 0. */
typedef struct port_range {
    int32_t first, last;
} port_range;

typedef enum algorithm_choice {
    ALGORITHM_AUTO,
    ALGORITHM_LATENCY,
    ALGORITHM_BANDWIDTH
} algorithm_choice;

const char *algorithm_name(algorithm_choice choice);

typedef enum transport_choice { TRANSPORT_AUTO, TRANSPORT_TCP, TRANSPORT_UCX } transport_choice;

const char *transport_name(transport_choice choice);

enum { SHARED_SERVERS_AUTO = -1 };

/* Where one algorithm takes over from another. */
typedef struct thresholds {
    size_t inline_bytes, latency_bytes, piece_bytes; /* 0 leaves it to the library */
    size_t direct_hosts;
} thresholds;

/* The strings point into the environment or the table, and are never null. */
typedef struct settings {
    double timeout;
    double late_warning;
    double heartbeat;
    bool checks_drift;
    size_t history;
    const char *timeline;
    double spin;
    size_t bucket_bytes;
    ddp_log_level log_level;
    const char *kernels;
    const char *address;
    const char *job;
    const char *generation;
    const char *token;
    const char *library;
    transport_choice transport;
    const char *interface;
    port_range ports;
    bool keeps_bbr;
    int32_t host_ranks;
    const char *servers;
    int32_t shared_servers;
    algorithm_choice algorithm;
    thresholds thresholds;
    const char *ucx_library, *cuda_library, *nccl_library;
} settings;

/* Reads them all; a malformed one gives DDP_ERROR_SETTING. An empty variable counts as not set. */
ddp_status settings_read(settings *out);

/* Logs a warning for each LIBDDP_* variable that is not in the table: probably a typing error. */
void settings_warn_of_unknown(void);

int32_t settings_count(void);
ddp_setting settings_describe(int32_t index);

#endif
