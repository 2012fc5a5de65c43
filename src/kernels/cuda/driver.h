/* Loads the CUDA driver. For this folder alone: other layers use gpu.h. */
#ifndef DDP_KERNELS_CUDA_DRIVER_H
#define DDP_KERNELS_CUDA_DRIVER_H

#include <stdbool.h>

#include "ddp_abi.h"
#include "kernels/cuda/driver_api.h"

typedef struct driver_facts {
    int32_t version, device_count;
    const char *text; /* what was found, or why nothing was */
    /* Null, or the name of the kernels that a stand-in for the driver brings along, as the test
     * double does, which then needs no fatbin. */
    const char *own_kernels;
} driver_facts;

/* Valid once driver_load has succeeded. */
extern cuda_functions driver;

/* Loads and initialises the driver, once; a failure stays. Creates no context. */
ddp_status driver_load(const char *function);

/* Tries to load it first. Lives for ever. */
const driver_facts *driver_describe(void);

/* True in the child of a process that had loaded it. */
bool driver_is_inherited(void);

/* Such as "CUDA_ERROR_OUT_OF_MEMORY (out of memory)". Lives until this thread's next call. */
const char *driver_explain(cuda_result result);

#endif
