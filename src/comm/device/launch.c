#include "comm/device/launch.h"

#include <sched.h>

#include "base/clock.h"
#include "comm/comm.h"
#include "comm/device/watch.h"
#include "comm/runner.h"

/* NCCL enqueues from a thread that it starts, which takes tens of microseconds. Anything longer is
 * a new connection, which waits for another rank. */
#define SECONDS_TO_SPIN 100e-6
#define SECONDS_TO_YIELD 0.002

static struct {
    const void *_Atomic holder;
    _Atomic uint64_t tally;
} turns[GPU_MOST_DEVICES];

bool launch_try_turn(const gpu *device, const void *holder) {
    const void *found = NULL;
    return atomic_compare_exchange_strong(&turns[gpu_index(device)].holder, &found, holder) ||
           found == holder;
}

void launch_end_turn(const gpu *device, const void *holder) {
    atomic_compare_exchange_strong(&turns[gpu_index(device)].holder, &holder, NULL);
}

uint64_t launch_tally(const gpu *device) { return turns[gpu_index(device)].tally; }

typedef struct {
    const attachment *device;
    const void *holder;
} claim;

static bool gets_turn_or_has_failed(const void *subject) {
    const claim *made = subject;
    return made->device->comm->failure.status != DDP_OK ||
           launch_try_turn(made->device->gpu, made->holder);
}

ddp_status launch_take_turn(const launcher *caller, const void *holder) {
    attachment *device = caller->device;
    if (launch_try_turn(device->gpu, holder)) return DDP_OK;
    context_lock(device->comm->context);
    flights_wait_locked(caller, gets_turn_or_has_failed, &(claim){device, holder});
    ddp_status status = comm_check_locked(device->comm, caller->function);
    context_unlock(device->comm->context);
    if (status != DDP_OK) launch_end_turn(device->gpu, holder);
    return status;
}

static bool is_settled(const void *subject) {
    const flight *carrier = subject;
    const attachment *device = carrier->device;
    if (device->comm->failure.status != DDP_OK) return true;
    if (device->complaint.status != DDP_OK) return false;
    ddp_status status = nccl_comm_poll(device->nccl);
    if (status != DDP_OK && status != DDP_PENDING) watch_complain_locked(carrier, status);
    return status == DDP_OK;
}

static ddp_status spin(nccl_comm *busy) {
    double start = clock_now();
    for (;;) {
        ddp_status status = nccl_comm_poll(busy);
        double spent = clock_now() - start;
        if (status != DDP_PENDING || spent > SECONDS_TO_YIELD) return status;
        if (spent > SECONDS_TO_SPIN) sched_yield();
        runner_relax();
    }
}

ddp_status launch_await(const launcher *caller, flight *carrier, ddp_status status) {
    ddp_comm *comm = caller->device->comm;
    if (status == DDP_PENDING) status = spin(caller->device->nccl);
    if (status == DDP_OK) return DDP_OK;
    context_lock(comm->context);
    if (status != DDP_PENDING) watch_complain_locked(carrier, status);
    flights_wait_locked(caller, is_settled, carrier);
    status = comm->failure.status == DDP_OK ? DDP_OK : comm_check_locked(comm, caller->function);
    context_unlock(comm->context);
    return status;
}

ddp_status launch_calls(const launcher *caller, flight *carrier, const nccl_call *calls,
                        size_t count, gpu_stream stream) {
    attachment *device = caller->device;
    for (size_t i = 0; i < count; i++) {
        signature alike = calls[i].call->signature;
        alike.root = device->comm->size;
        turns[gpu_index(device->gpu)].tally += hash_bytes(HASH_START, &alike, sizeof alike);
    }
    ddp_status status = nccl_comm_enqueue(device->nccl, calls, count, stream);
    /* While NCCL's thread starts, the signatures go out for nothing. */
    if (caller->is_interruptible) {
        context_lock(device->comm->context);
        progress_nudge_locked(device->comm->context);
        context_unlock(device->comm->context);
    }
    return launch_await(caller, carrier, status);
}
