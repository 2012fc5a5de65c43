/* What the handlers need of the CUDA driver, which XLA has loaded by the time that they run. */
#ifndef DDP_JAX_CUDA_H
#define DDP_JAX_CUDA_H

#include <stddef.h>
#include <stdint.h>

/* Each function returns null, or the name of the driver's error. */

/* Makes the stream's context current, until cuda_leave. */
const char *cuda_enter(void *stream, int32_t *device_index);
void cuda_leave(void);

/* Waits for the stream. */
const char *cuda_read(void *host, const void *device, size_t bytes, void *stream);

/* For a few bytes, which the driver has taken when this returns. */
const char *cuda_write(void *device, const void *host, size_t bytes, void *stream);

#endif
