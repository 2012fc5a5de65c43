/* A loss scaler whose state lies on a device. */
#ifndef DDP_TRAIN_DEVICE_SCALER_H
#define DDP_TRAIN_DEVICE_SCALER_H

#include "kernels/cuda/gpu.h"

/* NULL for a scaler on the host. */
gpu *scaler_device(const ddp_scaler *self);

/* For one on a device, which is entered: orders the stream after its last update. */
ddp_status scaler_share_scale(const ddp_scaler *self, gpu_stream stream, const float **scale);

/* The device is entered, and is the scaler's if that has moved before. Waits for the stream. */
ddp_status scaler_move(ddp_scaler *self, gpu *device, gpu_stream stream, const char *function);

/* For one on a device, which is entered. Also does as scaler_check_stuck. */
ddp_status scaler_update_in_stream(ddp_scaler *self, const ddp_device_statistics *statistics,
                                   gpu_stream stream);

/* Gives DDP_ERROR_NOT_FINITE, once, if the device has found the scale stuck. Does not wait. */
ddp_status scaler_check_stuck(ddp_scaler *self);

/* Frees what the scaler has on a device, if anything, and waits for that device. */
void scaler_leave_device(ddp_scaler *self);

#endif
