#include "link/ucx/hail.h"

#include "link/ucx/library.h"

enum { KIND_BITS = 2 };

uint64_t ucx_hail_to_tag(ucx_hail hail) {
    return (uint64_t)hail.token << 32 | (uint32_t)hail.sender << KIND_BITS | hail.kind;
}

bool ucx_hail_take(ucx_worker *worker, ucx_hail *hail) {
    ucx_tag_facts facts;
    ucx_tagged *message = ucx.ucp_tag_probe_nb(worker, 0, 0, true, &facts);
    if (!message) return false;
    char nothing;
    void *request =
        ucx.ucp_tag_msg_recv_nbx(worker, &nothing, 0, message, &(ucx_request_params){0});
    if (request && !ucx_is_error(request)) ucx.ucp_request_free(request);
    *hail = (ucx_hail){.token = (uint32_t)(facts.tag >> 32),
                       .sender = (int32_t)((uint32_t)facts.tag >> KIND_BITS),
                       .kind = (ucx_hail_kind)(facts.tag % (1U << KIND_BITS))};
    return true;
}
