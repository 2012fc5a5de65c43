/* Exported functions that stop a job, or carry it on after a failure. */
#include "api/checks.h"
#include "base/text.h"
#include "comm/comm.h"
#include "comm/shrink.h"
#include "comm/stop.h"

ddp_status ddp_comm_abort(ddp_comm *comm, const char *reason) {
    ddp_status status = check_comm(comm, __func__);
    if (status != DDP_OK) return status;
    char shown[512];
    text_copy_printable(shown, sizeof shown, reason && *reason ? reason : "no reason was given.");
    context_lock(comm->context);
    comm_fail_here_locked(comm, DDP_ERROR_ABORTED, "aborted: %s", shown);
    context_unlock(comm->context);
    return DDP_OK;
}

ddp_status ddp_comm_shrink(ddp_comm *comm, int64_t progress, double timeout_seconds,
                           ddp_comm **shrunk, int32_t *furthest) {
    if (shrunk) *shrunk = NULL;
    ddp_status status = check_comm(comm, __func__);
    if (status == DDP_OK) status = check_not_null((const void *)shrunk, __func__, "shrunk");
    if (status == DDP_OK) status = check_timeout(timeout_seconds, __func__);
    if (status != DDP_OK) return status;
    int32_t unused = 0;
    return shrink_comm(comm, progress, timeout_seconds > 0 ? timeout_seconds : comm->timeout,
                       shrunk, furthest ? furthest : &unused);
}

/* A signal handler may call it, so it sets no message. */
void ddp_comm_request_stop(ddp_comm *comm) {
    if (comm) stop_request(comm);
}

ddp_status ddp_comm_should_stop(ddp_comm *comm, int32_t *requester) {
    ddp_status status = check_comm(comm, __func__);
    if (status != DDP_OK) return status;
    status = check_not_null(requester, __func__, "requester");
    if (status == DDP_OK) return stop_agree(comm, requester);
    comm_refuse(comm, status_message());
    return status;
}
