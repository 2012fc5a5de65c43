/* Exported functions of the loss scaler. */
#include "train/scaler.h"

#include <errno.h>
#include <stdlib.h>

#include "api/checks.h"
#include "api/tensor_list.h"

static ddp_status assign(ddp_scaler *scaler, double scale, const ddp_scaler_state *state,
                         const char *function) {
    ddp_scaler wanted = {.scale = scale};
    ddp_status status = read_struct(&wanted.state, sizeof wanted.state, state, function, "state");
    scaler_fill_defaults(&wanted.state);
    return status == DDP_OK ? scaler_assign(scaler, wanted, function) : status;
}

ddp_status ddp_scaler_create(double scale, const ddp_scaler_state *state, ddp_scaler **scaler) {
    ddp_status status = check_not_null((const void *)scaler, __func__, "scaler");
    if (status != DDP_OK) return status;
    *scaler = NULL;
    ddp_scaler wanted;
    status = assign(&wanted, scale, state, __func__);
    if (status != DDP_OK) return status;
    *scaler = malloc(sizeof **scaler);
    if (!*scaler) return status_fail_errno(ENOMEM, "Cannot create a loss scaler");
    **scaler = wanted;
    return DDP_OK;
}

ddp_status ddp_scaler_destroy(ddp_scaler *scaler) {
    free(scaler);
    return DDP_OK;
}

double ddp_scaler_scale(const ddp_scaler *scaler) { return scaler ? scaler->scale : 0; }

ddp_status ddp_scaler_update(ddp_scaler *scaler, const ddp_statistics *statistics) {
    ddp_statistics given;
    ddp_status status = check_not_null(scaler, __func__, "scaler");
    if (status == DDP_OK) status = read_statistics(&given, statistics, __func__);
    return status == DDP_OK ? scaler_update(scaler, &given) : status;
}

ddp_status ddp_scaler_get_state(const ddp_scaler *scaler, ddp_scaler_state *state) {
    ddp_status status = check_not_null(scaler, __func__, "scaler");
    if (status != DDP_OK) return status;
    return write_struct(state, &scaler->state, sizeof scaler->state, __func__, "state");
}

ddp_status ddp_scaler_set_state(ddp_scaler *scaler, double scale, const ddp_scaler_state *state) {
    ddp_status status = check_not_null(scaler, __func__, "scaler");
    return status == DDP_OK ? assign(scaler, scale, state, __func__) : status;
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
    status = check_not_null(out, __func__, "out");
    if (status == DDP_OK) scaler_save(scaler, out);
    return status;
}

ddp_status ddp_scaler_load(ddp_scaler *scaler, const void *in, size_t bytes) {
    ddp_status status = check_not_null(scaler, __func__, "scaler");
    if (status == DDP_OK && bytes > 0) status = check_not_null(in, __func__, "in");
    return status == DDP_OK ? scaler_load(scaler, in, bytes) : status;
}
