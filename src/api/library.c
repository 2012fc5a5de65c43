/* Exported functions that need no communicator. */
#include "engine/nccl/library.h"
#include "api/checks.h"
#include "base/dtype.h"
#include "base/log.h"
#include "kernels/cuda/gpu.h"
#include "link/ucx/ucx_link.h"

const char *ddp_status_name(ddp_status status) { return status_name(status); }
const char *ddp_last_error(void) { return status_message(); }
size_t ddp_dtype_size(ddp_dtype dtype) { return dtype_size(dtype); }
const char *ddp_dtype_name(ddp_dtype dtype) { return dtype_name(dtype); }
void ddp_set_log_callback(ddp_log_fn log, void *user) { log_set_callback(log, user); }

int32_t ddp_version(void) {
    return DDP_VERSION_MAJOR * 1000000 + DDP_VERSION_MINOR * 1000 + DDP_VERSION_PATCH;
}

ddp_status ddp_get_info(ddp_info *info) {
    settings chosen;
    const kernel_set *kernels = NULL;
    ddp_status status = settings_read(&chosen);
    if (status == DDP_OK) status = kernels_select(chosen.kernels, &kernels);
    if (status != DDP_OK) return status;
    bool has_ucx = ucx_is_installed(&chosen);
    const ddp_info ours = {.capabilities =
                               DDP_CAPABILITY_SHARED_MEMORY | (has_ucx ? DDP_CAPABILITY_UCX : 0) |
                               (gpu_is_built_with_kernels() ? DDP_CAPABILITY_CUDA_KERNELS : 0),
                           .version = VERSION_TEXT,
                           .kernels = kernels_name(kernels),
                           .available_kernels = kernels_available(),
                           .transports = has_ucx ? "shm tcp ucx" : "shm tcp"};
    return write_struct(info, &ours, sizeof ours, __func__, "info");
}

ddp_status ddp_get_device_info(ddp_device_type device_type, ddp_device_info *info) {
    if (device_type != DDP_DEVICE_CUDA) {
        return status_fail(DDP_ERROR_UNSUPPORTED, "%s: device_type is %d. Pass DDP_DEVICE_CUDA.",
                           __func__, device_type);
    }
    ddp_device_info ours = {0};
    gpu_describe(&ours);
    nccl_describe(&ours);
    return write_struct(info, &ours, sizeof ours, __func__, "info");
}

int32_t ddp_setting_count(void) { return settings_count(); }

ddp_status ddp_get_setting(int32_t index, ddp_setting *setting) {
    if (index < 0 || index >= settings_count()) {
        return status_fail(DDP_ERROR_ARGUMENT, "%s: index %d is not from 0 to %d.", __func__, index,
                           settings_count() - 1);
    }
    const ddp_setting ours = settings_describe(index);
    return write_struct(setting, &ours, sizeof ours, __func__, "setting");
}
