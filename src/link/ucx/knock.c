#include "link/ucx/knock.h"

#include "link/ucx/library.h"

enum { KIND_BITS = 2 };

uint64_t ucx_knock_to_tag(ucx_knock knock) {
    return (uint64_t)knock.token << 32 | (uint32_t)knock.sender << KIND_BITS | knock.kind;
}

bool ucx_knock_take(ucx_worker *worker, ucx_knock *knock) {
    ucx_tag_facts facts;
    ucx_tagged *message = ucx.ucp_tag_probe_nb(worker, 0, 0, true, &facts);
    if (!message) return false;
    char nothing;
    void *request =
        ucx.ucp_tag_msg_recv_nbx(worker, &nothing, 0, message, &(ucx_request_params){0});
    if (request && !ucx_is_error(request)) ucx.ucp_request_free(request);
    *knock = (ucx_knock){.token = (uint32_t)(facts.tag >> 32),
                         .sender = (int32_t)((uint32_t)facts.tag >> KIND_BITS),
                         .kind = (ucx_knock_kind)(facts.tag % (1U << KIND_BITS))};
    return true;
}
