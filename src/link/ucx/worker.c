#include "link/ucx/worker.h"

#include <errno.h>
#include <glob.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/status.h"
#include "base/text.h"
#include "link/ports.h"
#include "link/ucx/headroom.h"
#include "link/ucx/library.h"
#include "link/ucx/tuning.h"
#include "link/ucx/ucx_log.h"

enum { DEVICES_CAPACITY = 512 };

ddp_status ucx_fail(ucx_status status, const char *what) {
    char causes[MESSAGE_CAPACITY / 2] = "";
    ucx_log_append_to(causes, sizeof causes);
    ucx_log_flush(DDP_LOG_DEBUG);
    bool ran_out = status == UCX_ERROR_NO_MEMORY || ucx_shortage_in(causes);
    return status_fail(ran_out ? DDP_ERROR_RESOURCE : DDP_ERROR_SYSTEM,
                       "UCX %u.%u cannot %s (%s%s). Check LIBDDP_INTERFACE, any UCX_* variables, "
                       "and the limits on open files (ulimit -n) and address space (ulimit -v).",
                       ucx_version / 100, ucx_version % 100, what, ucx.ucs_status_string(status),
                       causes);
}

static bool is_active(const char *state_path) {
    char state[8] = "";
    FILE *file = fopen(state_path, "re");
    if (!file) return false;
    bool has_read = fgets(state, sizeof state, file);
    fclose(file);
    return has_read && strncmp(state, "4:", 2) == 0;
}

/* The active ports, as UCX names them. */
static void list_rdma_devices(const char *folder, char devices[DEVICES_CAPACITY]) {
    char pattern[256] = "";
    text_append(pattern, sizeof pattern, "%s/*/ports/*/state", folder);
    devices[0] = '\0';
    glob_t found;
    if (glob(pattern, 0, NULL, &found) != 0) return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char device[64], port[8];
        const char *path = found.gl_pathv[i];
        if (sscanf(path + strlen(folder), "/%63[^/]/ports/%7[^/]", device, port) == 2 &&
            is_active(path)) {
            text_append(devices, DEVICES_CAPACITY, "%s%s:%s", *devices ? "," : "", device, port);
        }
    }
    globfree(&found);
}

bool ucx_finds_rdma_port(const char *rdma_folder) {
    char devices[DEVICES_CAPACITY];
    list_rdma_devices(rdma_folder, devices);
    return *devices;
}

/* UCP tells which transports it chose only in text, with a line for each such as
 * "# resource 0 : md 0 dev 0 flags -- tcp/lo". */
static void survey(ucx_node *self) {
    self->devices = 0;
    self->is_rdma = false;
    char *text = NULL;
    size_t bytes = 0;
    FILE *stream = open_memstream(&text, &bytes);
    if (!stream) return;
    ucx.ucp_context_print_info(self->context, stream);
    if (fclose(stream) == 0) {
        for (const char *at = text; (at = strstr(at, " resource ")); at++) self->devices++;
        self->is_rdma = strstr(text, " rc_") || strstr(text, " dc_");
    }
    free(text);
}

static ucx_status start(ucx_node *self, const ucx_tuning *wanted) {
    ucx_config *config = NULL;
    ucx_status status = ucx.ucp_config_read(NULL, NULL, &config);
    if (status != UCX_OK) return status;
    status = ucx_tune(config, wanted);
    ucx_context_params context = {.mask = UCX_CONTEXT_FEATURES,
                                  .features = UCX_FEATURE_MESSAGES | UCX_FEATURE_TAGS |
                                              UCX_FEATURE_RMA | UCX_FEATURE_WAKEUP};
    if (status == UCX_OK) {
        status = ucx.ucp_init_version(UCX_OLDEST_VERSION / 100, UCX_OLDEST_VERSION % 100, &context,
                                      config, &self->context);
    }
    ucx.ucp_config_release(config);
    if (status != UCX_OK) return status;

    survey(self);
    self->port = wanted->port;
    ucx_context_facts facts = {.mask = UCX_QUERY_REQUEST_BYTES};
    ucx.ucp_context_query(self->context, &facts);
    self->request_bytes = facts.request_bytes;
    ucx_worker_params worker = {UCX_WORKER_THREAD_MODE, UCX_THREADS_SERIALIZED};
    status = ucx.ucp_worker_create(self->context, &worker, &self->worker);
    if (status != UCX_OK) ucx_node_close(self);
    return status;
}

/* The kernel may have devices that this UCX, or the user's choice of transports, does not serve. */
static ucx_status start_on_best_devices(ucx_node *self, ucx_tuning wanted) {
    if (*wanted.rdma_devices) {
        ucx_status status = start(self, &wanted);
        if (status == UCX_ERROR_BUSY || (status == UCX_OK && self->is_rdma)) return status;
        ucx_node_close(self);
        ucx_log_flush(status == UCX_OK ? DDP_LOG_DEBUG : DDP_LOG_WARNING);
        wanted.rdma_devices = "";
    }
    return start(self, &wanted);
}

/* Returns the port if it is free, or a free one for 0. Otherwise minus errno. */
static int try_port(int port, bool is_ipv6) {
    struct sockaddr_in6 six = {.sin6_family = AF_INET6, .sin6_port = htons((uint16_t)port)};
    struct sockaddr_in four = {.sin_family = AF_INET, .sin_port = six.sin6_port};
    struct sockaddr *any = is_ipv6 ? (struct sockaddr *)&six : (struct sockaddr *)&four;
    socklen_t bytes = is_ipv6 ? sizeof six : sizeof four;
    int fd = socket(any->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) return -errno;
    bool is_free = bind(fd, any, bytes) == 0 && getsockname(fd, any, &bytes) == 0;
    int result = is_free ? ntohs(is_ipv6 ? six.sin6_port : four.sin_port) : -errno;
    close(fd);
    return result;
}

static bool parse_range(const char *text, port_range *ports) {
    char *end = NULL;
    long first = strtol(text, &end, 10);
    long last = *end == '-' ? strtol(end + 1, &end, 10) : first;
    if (*end || first < 0 || first > last || last > UINT16_MAX) return false;
    *ports = (port_range){(int32_t)first, (int32_t)last};
    return true;
}

/* We pick the port: given a range that is all taken, UCX would try for ever. */
ddp_status ucx_node_open(ucx_node *self, const network_choice *network, port_range ports,
                         const char *rdma_folder) {
    const char *users_ports = ucx_users_tcp_value("PORT_RANGE");
    if (users_ports && !parse_range(users_ports, &ports)) {
        return status_fail(DDP_ERROR_SETTING,
                           "UCX_TCP_PORT_RANGE is \"%s\", but must be a range of ports, such as "
                           "40000-40999.",
                           users_ports);
    }
    char rdma_devices[DEVICES_CAPACITY];
    list_rdma_devices(rdma_folder, rdma_devices);
    port_search search = {.range = ports, .offset = getpid()};
    for (int wanted; port_search_next(&search, &wanted);) {
        int port = try_port(wanted, network->is_ipv6);
        if (port == -EADDRINUSE || port == -EACCES) continue;
        if (port < 0) return status_fail_errno(-port, "Cannot find a port for UCX");
        ucx_status status = start_on_best_devices(self, (ucx_tuning){network, rdma_devices, port});
        if (status == UCX_OK) return DDP_OK;
        if (status != UCX_ERROR_BUSY) {
            char what[sizeof network->interfaces + 32] = "";
            text_append(what, sizeof what, "start on %s with %s", network->interfaces,
                        network->is_ipv6 ? "IPv6" : "IPv4");
            return ucx_fail(status, what);
        }
        ucx_log_flush(DDP_LOG_DEBUG);
    }
    if (ports.last == 0) return status_fail(DDP_ERROR_RESOURCE, "No TCP port is free for UCX.");
    return status_fail(DDP_ERROR_RESOURCE,
                       "No port in %d-%d is free for UCX. Widen %s: each rank of a host needs one, "
                       "and a port stays taken for a minute after a job.",
                       ports.first, ports.last,
                       users_ports ? "UCX_TCP_PORT_RANGE" : "LIBDDP_PORTS");
}

void ucx_node_close(ucx_node *self) {
    if (self->worker) ucx.ucp_worker_destroy(self->worker);
    if (self->context) ucx.ucp_cleanup(self->context);
    *self = (ucx_node){0};
}
