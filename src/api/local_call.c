#include "api/local_call.h"

#include "api/checks.h"
#include "api/tensor_list.h"
#include "kernels/cuda/passes.h"
#include "train/device_scaler.h"

static ddp_status enter_device(local_call *self, const char *function) {
    gpu *device = NULL;
    ddp_status status = gpu_open(self->options.device_index, function, &device);
    if (status == DDP_OK) status = gpu_enter(device);
    if (status != DDP_OK) return status;
    self->device = device;
    status = gpu_check_stream(device, self->options.stream, function);
    return status == DDP_OK ? gpu_load_kernels(device, function) : status;
}

ddp_status local_call_begin(local_call *self, const ddp_call_options *options,
                            const char *function) {
    self->device = NULL;
    const ddp_call_options *given = &self->options;
    ddp_status status = read_struct(&self->options, sizeof *given, options, function, "options");
    if (status == DDP_OK) status = check_known_device(given->device_type, function);
    if (status != DDP_OK) return status;
    if (given->group) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: this call is local, and joins no group. Leave it null.", function);
    }
    if (given->device_type == DDP_DEVICE_CUDA) return enter_device(self, function);
    if (!given->stream && !given->device_statistics) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: a call on the host takes no stream and no device_statistics. Leave "
                       "both null, or set device_type.",
                       function);
}

void local_call_end(local_call *self) {
    if (self->device) gpu_leave(self->device);
}

ddp_status local_call_check_statistics(const local_call *self,
                                       const ddp_device_statistics *statistics,
                                       const char *function, const char *argument) {
    if ((uintptr_t)statistics % _Alignof(ddp_device_statistics) == 0)
        return gpu_check_memory(self->device, statistics, sizeof *statistics, function, argument);
    return status_fail(DDP_ERROR_ARGUMENT, "%s: %s (%p) must be aligned to %zu bytes.", function,
                       argument, (const void *)statistics, _Alignof(ddp_device_statistics));
}

ddp_status local_call_check_scaler(const local_call *self, const ddp_scaler *scaler,
                                   const char *function) {
    const gpu *home = scaler_device(scaler);
    if (!home || home == self->device) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: the scaler has moved to CUDA device %d, but the call is for device %d. "
                       "Use a scaler for each device.",
                       function, gpu_index(home), gpu_index(self->device));
}
