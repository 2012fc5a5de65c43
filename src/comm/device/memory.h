/* A device's memory for the user. */
#ifndef DDP_COMM_DEVICE_MEMORY_H
#define DDP_COMM_DEVICE_MEMORY_H

#include <stdbool.h>

#include "ddp_abi.h"

/* Zeroed, for every stream. */
ddp_status device_memory_allocate(int32_t index, size_t bytes, const char *function, void **data);

/* False if it is not from there. */
bool device_memory_free(void *data, ddp_status *status);

#endif
