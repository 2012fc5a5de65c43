/* Exported functions of work handles. */
#include "comm/work.h"

#include <math.h>

#include "api/checks.h"
#include "comm/device/calls.h"

static ddp_status check_work(const ddp_work *work, const char *function) {
    return work ? check_comm(work->comm, function) : check_not_null(work, function, "work");
}

ddp_status ddp_work_test(ddp_work *work) {
    ddp_status status = check_work(work, __func__);
    return status == DDP_OK ? work_test(work) : status;
}

ddp_status ddp_work_wait(ddp_work *work, double timeout_seconds) {
    ddp_status status = check_work(work, __func__);
    if (status != DDP_OK) return status;
    if (isnan(timeout_seconds)) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: timeout_seconds is NaN. Give a time, or -1 for no limit.",
                           __func__);
    }
    return work_wait(work, timeout_seconds);
}

ddp_status ddp_work_wait_on_stream(ddp_work *work, void *stream) {
    ddp_status status = check_work(work, __func__);
    return status == DDP_OK ? device_wait_on_stream(work, stream, __func__) : status;
}

ddp_status ddp_work_on_complete(ddp_work *work, ddp_work_fn on_complete, void *user) {
    ddp_status status = check_work(work, __func__);
    if (status != DDP_OK) return status;
    if (!on_complete) return check_not_null(NULL, __func__, "on_complete");
    return work_on_complete(work, on_complete, user);
}

ddp_status ddp_work_release(ddp_work *work) {
    if (!work) return DDP_OK;
    ddp_status status = check_work(work, __func__);
    if (status == DDP_OK) work_release(work);
    return status;
}
