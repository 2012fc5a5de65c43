/* Gives NCCL its work. Kernels of two communicators can wait for each other unless all ranks launch
 * them in one order, so on each device of the process one launcher at a time has the turn. All of
 * this needs no lock to be held. */
#ifndef DDP_COMM_DEVICE_LAUNCH_H
#define DDP_COMM_DEVICE_LAUNCH_H

#include "comm/device/flight.h"

/* `holder` is any address that names the launcher. True also if it has the turn already. */
bool launch_try_turn(const gpu *device, const void *holder);

/* Fails only with the communicator. */
ddp_status launch_take_turn(const launcher *caller, const void *holder);

/* Does nothing unless that holder has the turn. Takes no lock. */
void launch_end_turn(const gpu *device, const void *holder);

/* A sum over all that has been launched on the device, which grows by the same on
 * ranks that launch the same. */
uint64_t launch_tally(const gpu *device);

/* With the turn, and the device entered. Returns once the calls are in the stream, or the
 * communicator has failed. */
ddp_status launch_calls(const launcher *caller, flight *carrier, const nccl_call *calls,
                        size_t count, gpu_stream stream);

/* The same for any call of NCCL's that has just given `status`. */
ddp_status launch_await(const launcher *caller, flight *carrier, ddp_status status);

#endif
