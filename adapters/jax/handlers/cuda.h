/* What the handlers need of the CUDA driver, which XLA has loaded by the time that they run. */
#ifndef DDP_JAX_CUDA_H
#define DDP_JAX_CUDA_H

#include <stddef.h>
#include <stdint.h>

/* Each function returns null, or the name of the driver's error. */

/* XLA runs a handler with its device's primary context current. Call this one first. */
const char *cuda_current_device(int32_t *device_index);

/* Waits for the stream. */
const char *cuda_read(void *host, const void *device, size_t bytes, void *stream);

/* For a few bytes, which the driver has taken when this returns. */
const char *cuda_write(void *device, const void *host, size_t bytes, void *stream);

#endif
