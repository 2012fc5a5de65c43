/* NCCL, loaded when it is first needed: LIBDDP_NCCL_LIBRARY, else the process's copy, pip's or the
 * system's. */
#ifndef DDP_ENGINE_NCCL_LIBRARY_H
#define DDP_ENGINE_NCCL_LIBRARY_H

#include "ddp_abi.h"
#include "engine/nccl/nccl_api.h"

/* Set once nccl_load has succeeded. Those for memory are all NULL, or none is. */
extern nccl_functions nccl;

/* DDP_ERROR_UNSUPPORTED if there is no usable copy, or DDP_ERROR_SETTING if the one that the
 * setting names is none. */
ddp_status nccl_load(int32_t *version);

/* Fills in what concerns the transport. */
void nccl_describe(ddp_device_info *info);

/* Gives DDP_OK, DDP_PENDING, or DDP_ERROR_DEVICE with NCCL's own words. */
ddp_status nccl_check(nccl_result result, const char *doing);

/* Non-blocking, unless NCCL_COMM_BLOCKING says otherwise. */
static inline nccl_config nccl_default_config(void) {
    return (nccl_config){.size = sizeof(nccl_config),
                         .magic = NCCL_SETTINGS_MAGIC,
                         .version = NCCL_OLDEST_VERSION,
                         .blocking = 0,
                         .cluster_size = NCCL_UNSET,
                         .fewest_blocks = NCCL_UNSET,
                         .most_blocks = NCCL_UNSET,
                         .shares_when_split = NCCL_UNSET,
                         .traffic_class = NCCL_UNSET};
}

/* Such as "2.28.9". */
typedef struct version_text {
    char text[24];
} version_text;
version_text nccl_version_text(int32_t version);

#endif
