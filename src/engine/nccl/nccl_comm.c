#include "engine/nccl/nccl_comm.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/thread.h"
#include "engine/nccl/library.h"
#include "engine/nccl/operations.h"

#define SECONDS_TO_FLUSH 5.0

struct nccl_comm {
    pthread_mutex_t lock; /* held during each call, which an abort must not overlap */
    gpu *device;
    nccl_target target; /* its handle is NULL before it connects, and from its end on */
    atomic_int references;
    atomic_bool is_ending, has_ended;
    bool aborts;
};

ddp_status nccl_comm_create(gpu *device, int rank, int size, nccl_comm **created) {
    nccl_comm *self = calloc(1, sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot create an NCCL communicator");
    ddp_status status = gpu_allocate(device, 1, &self->target.scratch);
    if (status != DDP_OK) {
        free(self);
        return status;
    }
    pthread_mutex_init(&self->lock, NULL);
    self->device = device;
    self->target.rank = rank;
    self->target.size = size;
    self->references = 1;
    *created = self;
    return DDP_OK;
}

void nccl_comm_release(nccl_comm *self) {
    if (!self || atomic_fetch_sub(&self->references, 1) != 1) return;
    pthread_mutex_destroy(&self->lock);
    free(self);
}

static ddp_status refuse_ended(void) {
    return status_fail(DDP_ERROR_ABORTED, "NCCL's communicator has been ended.");
}

ddp_status nccl_comm_connect(nccl_comm *self, const nccl_id *id) {
    nccl_config config = nccl_default_config();
    nccl_target *target = &self->target;
    pthread_mutex_lock(&self->lock);
    ddp_status status = self->is_ending
                            ? refuse_ended()
                            : nccl_check(nccl.CommInitRankConfig(&target->handle, target->size, *id,
                                                                 target->rank, &config),
                                         "connect the ranks");
    pthread_mutex_unlock(&self->lock);
    return status == DDP_OK ? DDP_PENDING : status; /* some versions say OK before they are done */
}

static ddp_status enqueue_locked(nccl_comm *self, const nccl_call *calls, size_t count) {
    static const char doing[] = "start an operation";
    ddp_status status = nccl_check(nccl.GroupStart(), doing);
    if (status != DDP_OK) return status;
    for (size_t i = 0; i < count && (status == DDP_OK || status == DDP_PENDING); i++)
        status = nccl_check(nccl_issue(&self->target, calls[i].call, calls[i].peer), doing);
    nccl_result result = nccl.GroupEnd();
    return status == DDP_OK || status == DDP_PENDING ? nccl_check(result, doing) : status;
}

ddp_status nccl_comm_enqueue(nccl_comm *self, const nccl_call *calls, size_t count,
                             gpu_stream stream) {
    pthread_mutex_lock(&self->lock);
    self->target.stream = stream;
    ddp_status status = self->is_ending ? refuse_ended() : enqueue_locked(self, calls, count);
    pthread_mutex_unlock(&self->lock);
    return status;
}

static ddp_status poll_handle(nccl_handle handle) {
    nccl_result state = NCCL_OK;
    nccl_result result = nccl.CommGetAsyncError(handle, &state);
    return nccl_check(result == NCCL_OK ? state : result, "go on");
}

ddp_status nccl_comm_poll(nccl_comm *self) {
    if (pthread_mutex_trylock(&self->lock) != 0) return DDP_PENDING;
    ddp_status status = DDP_PENDING;
    if (self->is_ending) {
        status = refuse_ended();
    } else if (self->target.handle) {
        status = poll_handle(self->target.handle);
    }
    pthread_mutex_unlock(&self->lock);
    return status;
}

static void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL); }

/* A finished kernel may have left data that NCCL's own thread has yet to send. */
static bool flush(nccl_handle handle) {
    double end = clock_now() + SECONDS_TO_FLUSH;
    ddp_status status = nccl_check(nccl.CommFinalize(handle), "finish");
    if (status == DDP_OK) status = DDP_PENDING;
    while (status == DDP_PENDING && clock_now() < end) {
        nap();
        status = poll_handle(handle);
    }
    return status == DDP_OK;
}

static void *run_ending(void *argument) {
    nccl_comm *self = argument;
    pthread_mutex_lock(&self->lock);
    nccl_handle handle = self->target.handle;
    self->target.handle = NULL;
    pthread_mutex_unlock(&self->lock);

    bool is_entered = gpu_enter(self->device) == DDP_OK;
    if (handle && !self->aborts && flush(handle)) {
        nccl.CommDestroy(handle);
    } else if (handle) {
        nccl.CommAbort(handle);
    }
    if (is_entered) {
        gpu_free(self->device, self->target.scratch);
        gpu_leave(self->device);
    }
    self->has_ended = true;
    nccl_comm_release(self);
    return NULL;
}

void nccl_comm_end(nccl_comm *self, bool aborts) {
    if (atomic_exchange(&self->is_ending, true)) return;
    self->aborts = aborts;
    self->references++;
    pthread_t thread;
    if (thread_start(run_ending, self, "ddp-nccl-end", &thread) == DDP_OK) {
        pthread_detach(thread);
    } else {
        run_ending(self);
    }
}

bool nccl_comm_has_ended(const nccl_comm *self) { return self->has_ended; }

/* Another thread's launch may still be under way, and NCCL takes no call until it is through. The
 * watch ends a communicator in which that takes too long. */
static ddp_status lock_when_ready(nccl_comm *self) {
    for (;;) {
        pthread_mutex_lock(&self->lock);
        ddp_status status = self->is_ending ? refuse_ended() : poll_handle(self->target.handle);
        if (status != DDP_PENDING) return status;
        pthread_mutex_unlock(&self->lock);
        nap();
    }
}

ddp_status nccl_memory_allocate(nccl_comm *self, gpu *device, size_t bytes, nccl_memory *memory) {
    *memory = (nccl_memory){0};
    if (!self || !nccl.MemAlloc) return gpu_allocate(device, bytes, &memory->data);
    /* The plain allocator explains a lack of memory better, and may serve where NCCL's cannot. */
    memory->is_nccls = nccl.MemAlloc(&memory->data, bytes) == NCCL_OK;
    if (!memory->is_nccls) memory->data = NULL;
    ddp_status status = memory->is_nccls ? DDP_OK : gpu_allocate(device, bytes, &memory->data);
    if (status != DDP_OK) return status;

    status = lock_when_ready(self);
    if (status == DDP_OK) {
        status = nccl_check(
            nccl.CommRegister(self->target.handle, memory->data, bytes, &memory->registration),
            "register memory");
    }
    pthread_mutex_unlock(&self->lock);
    if (status != DDP_OK) nccl_memory_free(self, device, memory);
    return status;
}

void nccl_memory_free(nccl_comm *self, gpu *device, nccl_memory *memory) {
    /* Unlike the driver's own, NCCL's allocator unmaps memory without waiting for its users. */
    if (memory->is_nccls) gpu_synchronize(device);
    if (memory->registration) {
        if (lock_when_ready(self) == DDP_OK)
            nccl.CommDeregister(self->target.handle, memory->registration);
        pthread_mutex_unlock(&self->lock);
    }
    if (memory->is_nccls) {
        nccl.MemFree(memory->data);
    } else {
        gpu_free(device, memory->data);
    }
    *memory = (nccl_memory){0};
}
