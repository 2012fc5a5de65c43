/* Exported functions of servers, and of the sets whose workers do not wait for each other. */
#include "api/set_checks.h"
#include "train/server/server.h"
#include "train/server/strategies.h"

static ddp_status check_server(const ddp_server *server, const char *function) {
    if (!server) return check_not_null(server, function, "server");
    if (!server_is_inherited(server)) return DDP_OK;
    return status_fail(DDP_ERROR_FORKED,
                       "%s: this process was forked from the server's, and cannot use its handle.",
                       function);
}

ddp_status ddp_server_create(const ddp_server_options *options, ddp_server **server) {
    ddp_status status = check_not_null((const void *)server, __func__, "server");
    if (status != DDP_OK) return status;
    *server = NULL;
    ddp_server_options chosen;
    settings config;
    status = read_struct(&chosen, sizeof chosen, options, __func__, "options");
    if (status == DDP_OK) status = settings_read(&config);
    if (status != DDP_OK) return status;
    server_address at = server_address_draw();
    if (chosen.address && !server_address_parse(chosen.address, strlen(chosen.address), &at)) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: the address is \"%s\". Write it as " SERVER_ADDRESS_FORMS ".",
                           __func__, at.text);
    }
    return server_create(&at, chosen.token && *chosen.token ? chosen.token : config.token, server);
}

ddp_status ddp_server_destroy(ddp_server *server) {
    if (!server) return DDP_OK;
    ddp_status status = check_server(server, __func__);
    if (status == DDP_OK) server_destroy(server);
    return status;
}

const char *ddp_server_address(const ddp_server *server) {
    return server ? server_get_address(server)->text : "";
}

ddp_status ddp_server_get_load(const ddp_server *server, ddp_server_load *load) {
    ddp_status status = check_server(server, __func__);
    if (status != DDP_OK) return status;
    const ddp_server_load ours = server_get_load(server);
    return write_struct(load, &ours, sizeof ours, __func__, "load");
}

ddp_status ddp_buckets_settle(ddp_buckets *buckets) {
    ddp_status status = check_committed(buckets, __func__);
    return status == DDP_OK && buckets_are_asynchronous(buckets) ? workers_settle(buckets) : status;
}

ddp_status ddp_buckets_lost_workers(ddp_buckets *buckets, int32_t *ranks, size_t capacity,
                                    size_t *count) {
    ddp_status status = check_committed(buckets, __func__);
    if (status == DDP_OK) status = check_not_null(count, __func__, "count");
    if (status == DDP_OK && capacity > 0) status = check_not_null(ranks, __func__, "ranks");
    if (status != DDP_OK) return status;
    *count = buckets_are_asynchronous(buckets) ? workers_list_lost(buckets, ranks, capacity) : 0;
    return DDP_OK;
}
