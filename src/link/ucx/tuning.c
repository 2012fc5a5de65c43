#include "link/ucx/tuning.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "link/ucx/library.h"

/* A packet with its head and all of UCX's headers. */
#define SEGMENT_BYTES (UCX_PACKET_LIMIT + 4 * KIB)

enum { FIRST_WITH_BRIDGE_SETTING = 116, FIRST_WITH_PREFIXES = 117, NAME_CAPACITY = 48 };

typedef struct {
    ucx_config *config;
    ucx_status status; /* the first failure */
} tuner;

static const char *users_value(const char *prefix, const char *name) {
    char variable[NAME_CAPACITY];
    snprintf(variable, sizeof variable, "UCX_%s%s", prefix, name);
    return getenv(variable);
}

/* UCX reads a transport's variable with or without its prefix. */
const char *ucx_users_tcp_value(const char *name) {
    const char *value = users_value("TCP_", name);
    return value ? value : users_value("", name);
}

uint64_t ucx_segment_bytes(void) {
    const char *value = ucx_users_tcp_value("RX_SEG_SIZE");
    if (!value) return SEGMENT_BYTES;
    char *unit = NULL;
    uint64_t count = strtoull(value, &unit, 10);
    static const char units[] = "BKMG";
    const char *known = *unit ? strchr(units, toupper((unsigned char)*unit)) : NULL;
    return known ? count << (10 * (known - units)) : count;
}

static void force(tuner *self, const char *name, const char *value) {
    if (self->status == UCX_OK) self->status = ucx.ucp_config_modify(self->config, name, value);
}

static void force_tcp(tuner *self, const char *name, const char *value) {
    char key[NAME_CAPACITY];
    snprintf(key, sizeof key, "%s%s", ucx_version >= FIRST_WITH_PREFIXES ? "TCP_" : "", name);
    force(self, key, value);
}

static void suggest(tuner *self, const char *name, const char *value) {
    if (!users_value("", name)) force(self, name, value);
}

static void suggest_tcp(tuner *self, const char *name, const char *value) {
    if (!ucx_users_tcp_value(name)) force_tcp(self, name, value);
}

static void tune_sockets(tuner *self, const ucx_tuning *wanted) {
    char number[24];
    snprintf(number, sizeof number, "%zu", SEGMENT_BYTES);
    suggest_tcp(self, "RX_SEG_SIZE", number);
    suggest_tcp(self, "AF_PRIO", wanted->network->is_ipv6 ? "inet6" : "inet");
    suggest_tcp(self, "CONN_NB", "y");
    if (ucx_version >= FIRST_WITH_BRIDGE_SETTING) suggest_tcp(self, "BRIDGE_ENABLE", "y");
    if (wanted->port) {
        /* It lies in the user's range, if there is one. */
        snprintf(number, sizeof number, "%d", wanted->port);
        force_tcp(self, "PORT_RANGE", number);
    }
}

ucx_status ucx_tune(ucx_config *config, const ucx_tuning *wanted) {
    tuner self = {config, UCX_OK};
    bool is_rdma = *wanted->rdma_devices;
    char devices[1024] = "";
    text_append(devices, sizeof devices, "%s%s%s", wanted->network->interfaces, is_rdma ? "," : "",
                wanted->rdma_devices);
    suggest(&self, "NET_DEVICES", devices);
    suggest(&self, "TLS", is_rdma ? "ib,tcp" : "tcp");
    /* The cache needs the memory hooks, and the link has its own. */
    suggest(&self, "RCACHE_ENABLE", "n");
    tune_sockets(&self, wanted);
    if (is_rdma) return self.status;

    /* UCX calls any other send complete while part of it may still wait in a buffer of its own. */
    suggest(&self, "ZCOPY_THRESH", "0");
    /* A probe that reaches a rank after its exit makes its kernel drop what it has yet to send.
     * TCP's own keepalive does not. */
    suggest(&self, "KEEPALIVE_INTERVAL", "inf");
    suggest(&self, "MAX_RNDV_RAILS", "1");
    return self.status;
}
