/* A loss scaler whose state lies on a device. */
#ifndef DDP_TRAIN_DEVICE_SCALER_H
#define DDP_TRAIN_DEVICE_SCALER_H

#include "kernels/cuda/gpu.h"

/* NULL for a scaler on the host. */
gpu *scaler_device(const ddp_scaler *self);

/* For one on a device, which is entered: orders the stream after its last update. */
ddp_status scaler_share_scale(const ddp_scaler *self, gpu_stream stream, const float **scale);

#endif
