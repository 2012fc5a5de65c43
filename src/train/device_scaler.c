/* The state lies in pinned memory, where a kernel updates it and the host reads it after an event.
 * Only the scale, which every pass reads, has a copy in the device's own memory. */
#include "train/device_scaler.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/passes.h"
#include "train/scaler.h"

struct device_scaler {
    gpu *device;
    scaler_record *record;
    float *scale;
    gpu_event *updated;
};

gpu *scaler_device(const ddp_scaler *self) { return self->moved ? self->moved->device : NULL; }

static ddp_status store_scale(device_scaler *self, double scale, gpu_stream stream) {
    const float narrow = (float)scale;
    uint32_t bits = 0;
    memcpy(&bits, &narrow, sizeof bits);
    ddp_status status = gpu_store(self->device, self->scale, bits, stream);
    return status == DDP_OK ? gpu_event_record(self->device, self->updated, stream) : status;
}

static void free_parts(device_scaler *self) {
    gpu_free(self->device, self->scale);
    gpu_free_pinned(self->device, self->record);
    gpu_event_destroy(self->device, self->updated);
}

static ddp_status create_parts(device_scaler *self, const scaler_values *values,
                               gpu_stream stream) {
    gpu *device = self->device;
    ddp_status status = gpu_allocate(device, sizeof *self->scale, (void **)&self->scale);
    if (status == DDP_OK)
        status = gpu_allocate_pinned(device, sizeof *self->record, (void **)&self->record);
    if (status == DDP_OK) status = gpu_event_create(device, &self->updated);
    if (status != DDP_OK) return status;
    *self->record = (scaler_record){.values = *values};
    status = store_scale(self, values->scale, stream);
    /* So that the caller may read the scale in any stream. */
    return status == DDP_OK ? gpu_event_synchronize(device, self->updated) : status;
}

ddp_status scaler_move(ddp_scaler *self, gpu *device, gpu_stream stream, const char *function) {
    if (self->moved) return DDP_OK;
    ddp_status status = gpu_load_kernels(device, function);
    if (status != DDP_OK) return status;
    device_scaler *moved = calloc(1, sizeof *moved);
    if (!moved) return status_fail_errno(ENOMEM, "%s: cannot move the loss scaler", function);
    moved->device = device;
    status = create_parts(moved, &self->values, stream);
    if (status == DDP_OK) {
        self->moved = moved;
        return DDP_OK;
    }
    free_parts(moved);
    free(moved);
    return status;
}

void scaler_leave_device(ddp_scaler *self) {
    device_scaler *moved = self->moved;
    /* That fails in a forked child, whose parent owns the parts. */
    if (moved && gpu_enter(moved->device) == DDP_OK) {
        free_parts(moved);
        gpu_leave(moved->device);
    }
    free(moved);
}

ddp_status scaler_share_scale(const ddp_scaler *self, gpu_stream stream, const float **scale) {
    *scale = self->moved->scale;
    return gpu_stream_wait(self->moved->device, stream, self->moved->updated);
}

ddp_status scaler_check_stuck(ddp_scaler *self) {
    scaler_record *record = self->moved ? self->moved->record : NULL;
    if (!record || !__atomic_load_n(&record->is_stuck, __ATOMIC_ACQUIRE)) return DDP_OK;
    const scaler_values values = record->stuck_values;
    __atomic_store_n(&record->is_stuck, 0, __ATOMIC_RELEASE);
    return scaler_report_stuck(&values, &(ddp_statistics){.tensor = -1});
}

ddp_status scaler_update_in_stream(ddp_scaler *self, const ddp_device_statistics *statistics,
                                   gpu_stream stream) {
    device_scaler *moved = self->moved;
    gpu *device = moved->device;
    /* The step counts all the same, or the ranks' scalers would differ by when each saw it. */
    const ddp_status earlier = scaler_check_stuck(self);
    ddp_status status = gpu_stream_wait(device, stream, moved->updated);
    if (status == DDP_OK)
        status = gpu_count_step(device, moved->record, moved->scale, statistics, stream);
    if (status == DDP_OK) status = gpu_event_record(device, moved->updated, stream);
    return status == DDP_OK ? earlier : status;
}

ddp_status scaler_read(const ddp_scaler *self, scaler_values *values) {
    device_scaler *moved = self->moved;
    if (!moved) {
        *values = self->values;
        return DDP_OK;
    }
    ddp_status status = gpu_enter(moved->device);
    if (status != DDP_OK) return status;
    status = gpu_event_synchronize(moved->device, moved->updated);
    if (status == DDP_OK) *values = moved->record->values;
    gpu_leave(moved->device);
    return status;
}

/* What any stream already holds must still see the old scale, and all that follows the new one. */
static ddp_status replace_scale(device_scaler *self, double scale) {
    ddp_status status = gpu_synchronize(self->device);
    if (status == DDP_OK) status = store_scale(self, scale, NULL);
    return status == DDP_OK ? gpu_event_synchronize(self->device, self->updated) : status;
}

ddp_status scaler_write(ddp_scaler *self, const scaler_values *values) {
    device_scaler *moved = self->moved;
    if (!moved) {
        self->values = *values;
        return DDP_OK;
    }
    ddp_status status = gpu_enter(moved->device);
    if (status != DDP_OK) return status;
    status = gpu_event_synchronize(moved->device, moved->updated);
    if (status == DDP_OK && values->scale != moved->record->values.scale)
        status = replace_scale(moved, values->scale);
    if (status == DDP_OK) *moved->record = (scaler_record){.values = *values};
    gpu_leave(moved->device);
    return status;
}
