/* Passes over lists of tensors on a device, which is entered. Arguments are checked by the caller.
 */
#ifndef DDP_TRAIN_TENSORS_ON_DEVICE_H
#define DDP_TRAIN_TENSORS_ON_DEVICE_H

#include "kernels/cuda/passes.h"

/* Finds the pass a workspace if it needs one. Waits only if `statistics` is not NULL. */
ddp_status tensors_transform_on_device(gpu *device, gpu_pass pass, const ddp_tensor *in,
                                       const ddp_tensor *out, size_t count, gpu_stream stream,
                                       ddp_statistics *statistics);

#endif
