/* Loads the embedded kernels on a device, and launches them. For this folder alone. */
#ifndef DDP_KERNELS_CUDA_MODULE_H
#define DDP_KERNELS_CUDA_MODULE_H

#include "kernels/cuda/launch.h"
#include "kernels/cuda/passes.h"

#define KERNEL_CONSTANT(name, argument) KERNEL_##name,
typedef enum kernel_id { GPU_KERNELS(KERNEL_CONSTANT) KERNEL_COUNT } kernel_id;
#undef KERNEL_CONSTANT

/* Loads the kernels if nobody has. The argument is copied. */
ddp_status module_launch(gpu *self, kernel_id kernel, unsigned blocks, unsigned threads,
                         const void *argument, gpu_stream stream);

#endif
