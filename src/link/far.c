#include "link/far.h"

#include <string.h>

#include "base/log.h"
#include "base/status.h"
#include "link/knock.h"
#include "link/tcp/tcp_link.h"
#include "link/ucx/ucx_link.h"

static ddp_status open_link(void *user, const network_choice *network, const void **address,
                            size_t *bytes) {
    far_link *self = user;
    self->is_ucx = network->uses_ucx;
    if (!self->is_ucx && self->may_use_rdma) {
        log_write(DDP_LOG_WARNING,
                  "This host has InfiniBand or RoCE, but the job uses TCP. For those, every host "
                  "needs an active port and UCX. LIBDDP_TRANSPORT=tcp silences this.");
    }
    ddp_status status = (self->is_ucx ? ucx_link_create : tcp_link_create)(
        self->config, network, self->arena, &self->link);
    if (status != DDP_OK) return status;
    const void *of_link = (self->is_ucx ? ucx_link_address : tcp_link_address)(self->link, bytes);
    doorstep door =
        doorstep_find(network, (self->is_ucx ? ucx_link_port : tcp_link_port)(self->link));
    if (*bytes + sizeof door > sizeof self->address) {
        return status_fail(DDP_ERROR_UNSUPPORTED,
                           "UCX's address is too long. Name fewer devices in UCX_NET_DEVICES.");
    }
    memcpy(self->address, of_link, *bytes);
    memcpy(self->address + *bytes, &door, sizeof door);
    *address = self->address;
    *bytes += sizeof door;
    return DDP_OK;
}

network_opener far_link_opener(far_link *self) {
    self->may_use_rdma = self->config->transport == TRANSPORT_AUTO && ucx_has_rdma_port();
    return (network_opener){open_link, self, self->may_use_rdma && ucx_is_installed(self->config)};
}

ddp_status far_link_set_job(const far_link *self, const job *joined) {
    if (!self->link) return DDP_OK;
    return (self->is_ucx ? ucx_link_set_job : tcp_link_set_job)(self->link, joined);
}
