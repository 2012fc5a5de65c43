/* Where a call that needs no communicator runs: on the host, or in a stream of a device. */
#ifndef DDP_API_LOCAL_CALL_H
#define DDP_API_LOCAL_CALL_H

#include "kernels/cuda/gpu.h"

typedef struct local_call {
    ddp_call_options options;
    gpu *device; /* entered; NULL on the host */
} local_call;

/* Checks the options. The call must be ended, also after a failure. */
ddp_status local_call_begin(local_call *self, const ddp_call_options *options,
                            const char *function);
void local_call_end(local_call *self);

/* That the pointer is aligned, and to the memory of the call's device. */
ddp_status local_call_check_statistics(const local_call *self,
                                       const ddp_device_statistics *statistics,
                                       const char *function, const char *argument);

/* That the scaler, if it has moved, is on the call's device. */
ddp_status local_call_check_scaler(const local_call *self, const ddp_scaler *scaler,
                                   const char *function);

#endif
