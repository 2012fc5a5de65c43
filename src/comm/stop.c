#include "comm/stop.h"

#include "comm/comm.h"

ddp_status stop_agree(ddp_comm *comm, int32_t *requester) {
    bool has_requested = stop_take_request(comm);
    int32_t first = has_requested ? comm->rank : INT32_MAX;
    const signature least = {.kind = COLLECTIVE_ALLREDUCE,
                             .dtype = DDP_INT32,
                             .op = DDP_MIN,
                             .flags = SIGNATURE_CHECKS,
                             .count = 1};
    submission asked = {0};
    collective_init(&asked.call, least, &first, &first);
    collective_set_purpose(&asked.call, "check for a request to stop");
    ddp_status status = comm_run(comm, &asked, "ddp_comm_should_stop", NULL);
    if (status != DDP_OK && has_requested) stop_request(comm);
    *requester = status == DDP_OK && first >= 0 && first < comm->size ? first : -1;
    return status;
}
