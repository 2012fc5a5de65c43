/* The kernels as nvcc compiled them, if the build found it. */
#ifndef DDP_KERNELS_CUDA_FATBIN_H
#define DDP_KERNELS_CUDA_FATBIN_H

typedef struct fatbin {
    const void *image;   /* null without kernels */
    int toolkit_version; /* such as 13000 */
    const char *targets; /* such as "sm_80 sm_90 compute_90" */
} fatbin;

extern const fatbin embedded_fatbin;

#endif
