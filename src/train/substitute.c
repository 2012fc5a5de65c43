/* Runs a user's reduction in place of the library's. It has a thread for each set: on a shared one,
 * two sets whose buckets come in different orders on two ranks would wait for each other. */
#include <inttypes.h>

#include "base/thread.h"
#include "comm/comm.h"
#include "train/device/set.h"

/* Turns the bucket into this rank's term of the sum. */
static void weigh(const ddp_buckets *set, const bucket *whole, const ddp_tensor *content) {
    double multiplier = step_multipliers(set, whole->dtype)[set->comm->rank];
    if (multiplier == 0) {
        memset(content->data, 0, whole->bytes);
    } else if (multiplier != 1) {
        tensor_transform(set->kernels, (tensor_pass){TRANSFORM_SCALE, multiplier}, content, content,
                         NULL);
    }
}

static ddp_status reduce(ddp_buckets *set, bucket *whole) {
    if (set->device) return device_bucket_substitute(whole);
    const ddp_region region = bucket_region(whole);
    const ddp_tensor content = {.count = region.count, .dtype = region.dtype, .data = region.data};
    weigh(set, whole, &content);
    status_set_message("%s", "");
    ddp_status status = set->options.reduce(set->options.reduce_user, &region);
    if (status != DDP_OK) return status;
    /* Every rank looks for overflow, so that all skip alike even if their results differ. */
    tensor_transform(set->kernels, (tensor_pass){TRANSFORM_MEASURE, 1}, &content, &content,
                     &whole->fused.stats);
    if (set->comm->rank != 0) whole->fused.stats.sum_of_squares = 0;
    step_copy_back_registered(whole);
    return DDP_OK;
}

static void fail_locked(ddp_buckets *set, const bucket *whole, ddp_status status) {
    /* A lost rank stays one, so that a host can tell that it should shrink. */
    bool is_passed_on = status == DDP_ERROR_PEER_LOST || status == DDP_ERROR_TIMEOUT ||
                        status == DDP_ERROR_MISMATCH || status == DDP_ERROR_ABORTED;
    comm_fail_here_locked(set->comm, is_passed_on ? status : DDP_ERROR_SYSTEM,
                          "failed in the user's reduction of bucket %td, with %s. %s",
                          whole - set->buckets, status_name(status), status_message());
}

/* The set's failure never changes once it is written, so it is read without its lock. */
static void abort_reduce_comm(const ddp_buckets *set) {
    ddp_comm *used = set->options.reduce_comm;
    if (!used) return;
    context_lock(used->context);
    if (!used->is_destroyed) {
        comm_fail_here_locked(used, DDP_ERROR_ABORTED, "gave up its step: %s",
                              set->comm->failure.message);
    }
    context_unlock(used->context);
}

static void serve_next_locked(ddp_buckets *set) {
    context *shared = set->comm->context;
    bucket *next = &set->buckets[set->step.launch_order[set->substitute.done]];
    bool runs = set->comm->failure.status == DDP_OK && !next->reduction.submitted.call.is_withdrawn;
    if (runs) {
        context_unlock(shared);
        ddp_status status = reduce(set, next);
        context_lock(shared);
        if (status != DDP_OK) fail_locked(set, next, status);
    }
    if (set->comm->failure.status != DDP_OK) {
        context_unlock(shared);
        abort_reduce_comm(set);
        context_lock(shared);
    }
    step_end_substitution_locked(next, runs && !set->device);
}

static void *serve(void *argument) {
    ddp_buckets *set = argument;
    substitute *self = &set->substitute;
    context *shared = set->comm->context;
    context_lock(shared);
    while (!self->is_stopping) {
        if (self->done < self->released) {
            serve_next_locked(set);
        } else {
            pthread_cond_wait(&self->needed, &shared->lock);
        }
    }
    context_unlock(shared);
    return NULL;
}

void substitute_release_locked(ddp_work *gate, ddp_status status) {
    (void)status; /* a failure has poisoned the communicator, where the thread finds it */
    ddp_buckets *set = gate->owner;
    set->substitute.released++;
    pthread_cond_signal(&set->substitute.needed);
}

ddp_status substitute_start(ddp_buckets *set) {
    if (!set->options.reduce) return DDP_OK;
    substitute *self = &set->substitute;
    *self = (substitute){.needed = PTHREAD_COND_INITIALIZER};
    ddp_status status = thread_start(serve, set, "ddp-reduce", &self->thread);
    self->is_running = status == DDP_OK;
    return status;
}

void substitute_stop(ddp_buckets *set) {
    substitute *self = &set->substitute;
    if (!self->is_running) return;
    context_lock(set->comm->context);
    self->is_stopping = true;
    pthread_cond_signal(&self->needed);
    context_unlock(set->comm->context);
    pthread_join(self->thread, NULL);
    pthread_cond_destroy(&self->needed);
    self->is_running = false;
}
