/* Reads the arguments of functions that work on lists of tensors and their statistics. */
#ifndef DDP_API_TENSOR_LIST_H
#define DDP_API_TENSOR_LIST_H

#include "ddp_abi.h"

/* Checks and copies a list, with "" for a null name. The caller frees *ours, also after a failure.
 */
ddp_status read_tensor_list(const ddp_tensor *theirs, size_t count, const char *function,
                            const char *argument, ddp_tensor **ours);

ddp_status read_statistics(ddp_statistics *ours, const ddp_statistics *theirs,
                           const char *function);
ddp_status check_clip(ddp_clip kind, double limit, const char *function);

#endif
