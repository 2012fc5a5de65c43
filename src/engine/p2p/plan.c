#include "engine/p2p/plan.h"

#include <inttypes.h>

#include "base/log.h"
#include "base/text.h"

/* Seconds for a message and for a byte. A job does not measure them for itself, because the choice
 * decides the order of a sum, and so its bits. The network is TCP at about 25 Gbit/s. */
#define FAR_MESSAGE 8e-6
#define FAR_BYTE 0.35e-9
#define NEAR_MESSAGE 0.5e-6
#define NEAR_BYTE 0.15e-9

/* The opening holds its whole payload twice. */
#define MOST_PAYLOAD MIB
#define MOST_FORCED_PAYLOAD (4 * MIB)

/* A larger input takes several packets and leaves the cache, and a pipeline measures faster. */
#define MOST_INPUT_BY_ESTIMATE (256 * KIB)

/* Of one rank, and of all. Any rank's may go to every other for nothing. */
#define LARGEST_PACK (16 * KIB)
#define SMALLEST_PACK 512
#define MOST_PACKED (64 * KIB)
#define LARGEST_PACK_OF_A_PAIR (63 * KIB)

#define LARGEST_CHUNK (512 * KIB)
#define SMALLEST_CHUNK (32 * KIB)

static bool is_16_bit_float(ddp_dtype dtype) {
    return dtype == DDP_FLOAT16 || dtype == DDP_BFLOAT16;
}

/* A sum of integers wraps, so their exact average needs all values in one place. */
static bool needs_all_values(const signature *agreed) {
    return agreed->op == DDP_AVG && !dtype_is_float(agreed->dtype);
}

/* Combining rounds at each step, which is too coarse for 16 bits. */
static bool may_combine(const collective *call) {
    const signature *agreed = &call->signature;
    bool rounds = agreed->op == DDP_SUM || agreed->op == DDP_AVG || agreed->op == DDP_PROD;
    return collective_shape_of(call)->reduces && !needs_all_values(agreed) &&
           !(rounds && is_16_bit_float(agreed->dtype));
}

/* Blocks that are neither reduced nor wanted by several ranks gain nothing from a relay. */
static bool goes_directly(const collective_shape *shape) {
    return !shape->reduces && (shape->deals || shape->root_receives);
}

static double far_steps(int hosts) {
    int doublings = 31 - __builtin_clz((unsigned)hosts);
    return doublings + (hosts > 1 << doublings ? 2 : 0);
}

/* `inward` and `outward` are the bytes between a leader and each of its ranks. */
static double opening_seconds(const topology *hosts, double far_bytes, double inward,
                              double outward) {
    return far_steps(hosts->host_count) * FAR_MESSAGE + far_bytes * FAR_BYTE +
           (hosts->most - 1) * (2 * NEAR_MESSAGE + (inward + outward) * NEAR_BYTE);
}

static double gather_seconds(const collective_shape *shape, const topology *hosts, double own,
                             double all) {
    int count = hosts->host_count;
    if (shape->root_sends) return opening_seconds(hosts, far_steps(count) * all, own, all);
    double folded = (count & (count - 1)) != 0 ? all : 0;
    return opening_seconds(hosts, all * (count - 1) / count + folded, own, all);
}

/* Each host sends and receives the others' share, twice if it is reduced and then spread. */
static double pipeline_seconds(const collective_shape *shape, const plan *self, double total) {
    const topology *hosts = self->hosts;
    double hops = self->groups > 1 ? 2 : 1;
    double passes = shape->reduces && !shape->deals ? 2 : 1;
    double far_bytes = total * (hosts->host_count - 1) / hosts->host_count;
    double near_bytes = total * (hosts->most - 1) / hosts->most;
    if (shape->root_sends) far_bytes = total;
    return passes *
           (hops * FAR_MESSAGE + far_bytes * FAR_BYTE + NEAR_MESSAGE + near_bytes * NEAR_BYTE);
}

static double direct_seconds(const topology *hosts, int size, double block) {
    return (size - hosts->fewest) * (FAR_MESSAGE / 2 + block * FAR_BYTE) + FAR_MESSAGE / 2;
}

static int groups_for(int hosts, plan_rules rules) {
    int groups = 1;
    while ((size_t)hosts > rules.thresholds.direct_hosts && (groups + 1) * (groups + 1) <= hosts)
        groups++;
    return groups;
}

/* Small enough that each rank owns one, and that its parts from all ranks fit the scratch. */
static size_t chunk_bytes_for(const plan *self, size_t total, plan_rules rules) {
    const topology *hosts = self->hosts;
    size_t largest = rules.thresholds.piece_bytes;
    if (!largest) largest = size_min(rules.largest_letter, LARGEST_CHUNK);
    largest = size_max(largest / CACHE_LINE * CACHE_LINE, SMALLEST_CHUNK);
    size_t share = size_divide_up(total, (size_t)hosts->host_count * (size_t)hosts->most);
    size_t wanted = size_min(size_max(size_round_up(share, CACHE_LINE), SMALLEST_CHUNK), largest);
    size_t parts = size_divide_up((size_t)hosts->host_count, (size_t)self->groups) +
                   (size_t)(self->groups - 1 + hosts->most);
    size_t fitting = PLAN_MOST_SCRATCH / 4 / parts;
    return size_min(wanted, fitting / CACHE_LINE * CACHE_LINE);
}

static void estimate_openings(plan *self, const collective *call, const team *ranks, size_t most) {
    const collective_shape *shape = collective_shape_of(call);
    size_t own = collective_in_bytes(call, ranks->size);
    if (collective_is_varied(call) || own > most) return;
    size_t all = shape->root_sends ? own : own * (size_t)ranks->size;
    if (all <= most) {
        self->seconds[METHOD_GATHER] =
            plan_is_for_pair(ranks)
                ? opening_seconds(&ranks->hosts, (double)call->bytes, 0, 0)
                : gather_seconds(shape, &ranks->hosts, (double)own, (double)all);
    }
    if (may_combine(call)) {
        double far_bytes = far_steps(ranks->hosts.host_count) * (double)own;
        self->seconds[METHOD_COMBINE] =
            opening_seconds(&ranks->hosts, far_bytes, (double)own, (double)own);
    }
}

/* Gathering gives the bits that one host would, so it wins where it is nearly as fast. */
static method best_opening(const double *seconds) {
    double gather = seconds[METHOD_GATHER];
    double combine = seconds[METHOD_COMBINE];
    if (gather > 0 && (combine == 0 || gather <= 1.1 * combine)) return METHOD_GATHER;
    return combine > 0 ? METHOD_COMBINE : METHOD_NONE;
}

static bool has_measured_limit(const collective *call, plan_rules rules) {
    const collective_shape *shape = collective_shape_of(call);
    return rules.thresholds.latency_bytes && shape->reduces && !shape->deals;
}

static bool prefers_opening(const collective *call, plan_rules rules, bool by_estimate) {
    if (rules.choice != ALGORITHM_AUTO) return rules.choice == ALGORITHM_LATENCY;
    return has_measured_limit(call, rules) ? call->bytes <= rules.thresholds.latency_bytes
                                           : by_estimate;
}

static size_t pack_bytes_for(const collective *call, const team *ranks, plan_rules rules) {
    if (!collective_is_varied(call) || rules.choice == ALGORITHM_BANDWIDTH) return 0;
    if (plan_is_for_pair(ranks)) return LARGEST_PACK_OF_A_PAIR;
    size_t share = MOST_PACKED / (size_t)ranks->size / CACHE_LINE * CACHE_LINE;
    return share >= SMALLEST_PACK ? size_min(share, LARGEST_PACK) : 0;
}

plan plan_make(const collective *call, const team *ranks, plan_rules rules) {
    plan self = {.method = METHOD_NONE};
    if (!collective_has_data(call)) return self;
    const collective_shape *shape = collective_shape_of(call);
    double seconds = opening_seconds(&ranks->hosts, 0, 0, 0);
    if (goes_directly(shape)) {
        self.method = METHOD_DIRECT;
        seconds += direct_seconds(&ranks->hosts, ranks->size, (double)call->bytes);
    } else {
        size_t total = call->signature.count * dtype_size(call->signature.dtype);
        if ((shape->deals || shape->collects) && !collective_is_varied(call)) {
            total *= (size_t)ranks->size;
        }
        self.method = METHOD_PIPELINE;
        self.hosts = needs_all_values(&call->signature) ? &ranks->flat : &ranks->hosts;
        self.groups =
            needs_all_values(&call->signature) ? 1 : groups_for(self.hosts->host_count, rules);
        self.chunk_bytes = chunk_bytes_for(&self, total, rules);
        if (!collective_is_varied(call)) {
            self.chunk_bytes = size_min(self.chunk_bytes, size_round_up(call->bytes, CACHE_LINE));
        }
        seconds += pipeline_seconds(shape, &self, (double)total);
    }
    self.seconds[self.method] = seconds;
    if (collective_is_compressed(call)) return self; /* which only a pipeline is */

    self.pack_bytes = pack_bytes_for(call, ranks, rules);
    estimate_openings(&self, call, ranks,
                      rules.choice == ALGORITHM_LATENCY ? MOST_FORCED_PAYLOAD : MOST_PAYLOAD);
    method opening = best_opening(self.seconds);
    bool by_estimate = self.seconds[opening] <= seconds &&
                       collective_in_bytes(call, ranks->size) <= MOST_INPUT_BY_ESTIMATE;
    if (opening != METHOD_NONE && prefers_opening(call, rules, by_estimate)) self.method = opening;
    return self;
}

void plan_log(const plan *self, const collective *call, uint64_t number, const team *ranks,
              plan_rules rules) {
    static const char *const names[METHOD_COUNT] = {"none", "gather", "combine", "pipeline",
                                                    "direct"};
    if (self->method == METHOD_NONE || !log_is_enabled(DDP_LOG_DEBUG)) return;
    const char *reason =
        has_measured_limit(call, rules) ? "by LIBDDP_LATENCY_BYTES" : "by its estimate";
    char estimates[160] = "";
    for (int each = METHOD_GATHER; each < METHOD_COUNT; each++) {
        if (self->seconds[each] == 0) continue;
        text_append(estimates, sizeof estimates, "%s%s %.0f us", *estimates ? ", " : "",
                    names[each], self->seconds[each] * 1e6);
    }
    log_write(DDP_LOG_DEBUG,
              "rank %d: %s #%" PRIu64 " of %" PRIu64 " %s values on %d hosts uses the algorithm "
              "\"%s\"%s, %s (%s).",
              ranks->rank, collective_shape_of(call)->name, number, call->signature.count,
              dtype_name(call->signature.dtype), ranks->hosts.host_count, names[self->method],
              self->pack_bytes ? " unless all blocks fit the opening" : "",
              rules.choice == ALGORITHM_AUTO ? reason : "the nearest to LIBDDP_ALGORITHM",
              estimates);
}
