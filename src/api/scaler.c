/* Exported functions of the loss scaler. */
#include "train/scaler.h"

#include <errno.h>
#include <stdlib.h>

#include "api/checks.h"
#include "api/local_call.h"
#include "train/device_scaler.h"

static ddp_status read_values(scaler_values *values, double scale, const ddp_scaler_state *state,
                              const char *function) {
    scaler_values wanted = {.scale = scale};
    ddp_status status = read_struct(&wanted.state, sizeof wanted.state, state, function, "state");
    scaler_fill_defaults(&wanted.state);
    return status == DDP_OK ? scaler_assign(values, wanted, function) : status;
}

ddp_status ddp_scaler_create(double scale, const ddp_scaler_state *state, ddp_scaler **scaler) {
    ddp_status status = check_not_null((const void *)scaler, __func__, "scaler");
    if (status != DDP_OK) return status;
    *scaler = NULL;
    scaler_values values;
    status = read_values(&values, scale, state, __func__);
    if (status != DDP_OK) return status;
    *scaler = malloc(sizeof **scaler);
    if (!*scaler) return status_fail_errno(ENOMEM, "Cannot create a loss scaler");
    **scaler = (ddp_scaler){.values = values};
    return DDP_OK;
}

ddp_status ddp_scaler_destroy(ddp_scaler *scaler) {
    if (scaler) scaler_leave_device(scaler);
    free(scaler);
    return DDP_OK;
}

double ddp_scaler_scale(const ddp_scaler *scaler) {
    scaler_values values;
    return scaler && scaler_read(scaler, &values) == DDP_OK ? values.scale : 0;
}

ddp_status ddp_scaler_update(ddp_scaler *scaler, const ddp_statistics *statistics) {
    ddp_statistics given;
    scaler_values values;
    ddp_status status = check_not_null(scaler, __func__, "scaler");
    if (status == DDP_OK) status = check_not_null(statistics, __func__, "statistics");
    /* Not read_statistics: a set that was clipped by value may have no norm, and none is needed. */
    if (status == DDP_OK)
        status = read_struct(&given, sizeof given, statistics, __func__, "statistics");
    if (status == DDP_OK) status = scaler_read(scaler, &values);
    if (status != DDP_OK) return status;
    const ddp_status earlier = scaler_check_stuck(scaler);
    const ddp_status counted = scaler_update(&values, &given);
    status = scaler_write(scaler, &values);
    if (status != DDP_OK) return status;
    return counted != DDP_OK ? counted : earlier;
}

static ddp_status begin_on_device(local_call *call, const ddp_scaler *scaler,
                                  const ddp_call_options *options, const char *function) {
    ddp_status status = local_call_begin(call, options, function);
    if (status == DDP_OK) status = check_not_null(scaler, function, "scaler");
    if (status != DDP_OK) return status;
    if (call->device) return local_call_check_scaler(call, scaler, function);
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: the options name no device. Set device_type to DDP_DEVICE_CUDA.",
                       function);
}

ddp_status ddp_scaler_move(ddp_scaler *scaler, const ddp_call_options *options,
                           const float **scale) {
    local_call call;
    ddp_status status = begin_on_device(&call, scaler, options, __func__);
    if (status == DDP_OK) status = scaler_move(scaler, call.device, call.options.stream, __func__);
    if (status == DDP_OK && scale) status = scaler_share_scale(scaler, call.options.stream, scale);
    local_call_end(&call);
    return status;
}

ddp_status ddp_scaler_update_on_device(ddp_scaler *scaler, const ddp_device_statistics *statistics,
                                       const ddp_call_options *options) {
    local_call call;
    ddp_status status = begin_on_device(&call, scaler, options, __func__);
    if (status == DDP_OK && !scaler_device(scaler)) {
        status =
            status_fail(DDP_ERROR_STATE,
                        "%s: the scaler is on the host. Call ddp_scaler_move first.", __func__);
    }
    if (status == DDP_OK) status = check_not_null(statistics, __func__, "statistics");
    if (status == DDP_OK)
        status = local_call_check_statistics(&call, statistics, __func__, "statistics");
    if (status == DDP_OK) status = scaler_update_in_stream(scaler, statistics, call.options.stream);
    local_call_end(&call);
    return status;
}

ddp_status ddp_scaler_get_state(const ddp_scaler *scaler, ddp_scaler_state *state) {
    scaler_values values;
    ddp_status status = check_not_null(scaler, __func__, "scaler");
    if (status == DDP_OK) status = scaler_read(scaler, &values);
    if (status != DDP_OK) return status;
    return write_struct(state, &values.state, sizeof values.state, __func__, "state");
}

ddp_status ddp_scaler_set_state(ddp_scaler *scaler, double scale, const ddp_scaler_state *state) {
    scaler_values values;
    ddp_status status = check_not_null(scaler, __func__, "scaler");
    if (status == DDP_OK) status = read_values(&values, scale, state, __func__);
    return status == DDP_OK ? scaler_write(scaler, &values) : status;
}

ddp_status ddp_scaler_save(const ddp_scaler *scaler, void *out, size_t capacity, size_t *bytes) {
    ddp_status status = check_not_null(scaler, __func__, "scaler");
    if (status == DDP_OK) status = check_not_null(bytes, __func__, "bytes");
    if (status != DDP_OK) return status;
    *bytes = SCALER_SAVED_BYTES;
    if (capacity == 0) return DDP_OK;
    if (capacity < *bytes) {
        return status_fail(DDP_ERROR_ARGUMENT, "%s: capacity is %zu. Give room for %zu bytes.",
                           __func__, capacity, *bytes);
    }
    scaler_values values;
    status = check_not_null(out, __func__, "out");
    if (status == DDP_OK) status = scaler_read(scaler, &values);
    if (status == DDP_OK) scaler_save(&values, out);
    return status;
}

ddp_status ddp_scaler_load(ddp_scaler *scaler, const void *in, size_t bytes) {
    scaler_values values;
    ddp_status status = check_not_null(scaler, __func__, "scaler");
    if (status == DDP_OK && bytes > 0) status = check_not_null(in, __func__, "in");
    if (status == DDP_OK) status = scaler_load(&values, in, bytes);
    return status == DDP_OK ? scaler_write(scaler, &values) : status;
}
