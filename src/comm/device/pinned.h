/* Pinned memory that is kept for reuse, since freeing it would wait for the whole device, and so
 * perhaps for another rank. Thread-safe. */
#ifndef DDP_COMM_DEVICE_PINNED_H
#define DDP_COMM_DEVICE_PINNED_H

#include "kernels/cuda/gpu.h"

/* Needs gpu_enter. */
ddp_status pinned_take(gpu *device, size_t bytes, void **data);

/* Never calls the driver. Accepts NULL. */
void pinned_give(gpu *device, void *data);

#endif
