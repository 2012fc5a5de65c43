#include "comm/context.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>

#include "base/log.h"
#include "comm/callbacks.h"
#include "comm/progress.h"
#include "engine/shm/shm_engine.h"

static void *run_progress_thread(void *argument) {
    progress_serve(argument);
    return NULL;
}

/* It has its own reference, as a callback may destroy the communicator. */
static void *run_callback_thread(void *argument) {
    callbacks_serve(argument);
    context_release(argument);
    return NULL;
}

/* The host's signals belong on the host's threads. */
static ddp_status start_thread(context *self, void *(*run)(void *), const char *name,
                               pthread_t *thread) {
    sigset_t all;
    sigset_t callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    int error = pthread_create(thread, NULL, run, self);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (error) return status_fail_errno(error, "Cannot start a thread");
    pthread_setname_np(*thread, name);
    return DDP_OK;
}

static ddp_status start_threads(context *self) {
    ddp_status status =
        start_thread(self, run_progress_thread, "ddp-progress", &self->progress_thread);
    if (status != DDP_OK) return status;
    self->has_progress_thread = true;
    status = start_thread(self, run_callback_thread, "ddp-callbacks", &self->callback_thread);
    if (status != DDP_OK) return status;
    self->has_callback_thread = true;
    self->references++;
    return DDP_OK;
}

static ddp_status set_up(context *self, const ddp_comm_options *options) {
    settings *chosen = &self->settings;
    ddp_status status = settings_read(chosen);
    if (status != DDP_OK) return status;
    log_set_level(chosen->log_level);
    settings_warn_of_unknown();
    if (options->timeout_seconds > 0) chosen->timeout = options->timeout_seconds;

    const kernel_set *kernels = NULL;
    status = kernels_select(chosen->kernels, &kernels);
    if (status == DDP_OK) status = arena_create(&self->arena);
    if (status == DDP_OK) status = job_join(options, chosen, arena_fd(self->arena), &self->job);
    if (status == DDP_OK) status = neighbours_create(self->arena, &self->job, &self->neighbours);
    if (status != DDP_OK) return status;
    self->bell = neighbours_bell(self->neighbours, self->job.rank);
    if (neighbours_are_crowded(self->neighbours)) chosen->spin = 0;

    status = shm_engine_create(&self->job, self->arena, self->neighbours, kernels, &self->engine);
    if (status == DDP_OK) status = start_threads(self);
    if (status != DDP_OK) return status;
    log_write(DDP_LOG_DEBUG, "rank %d of %d joined: shared memory, %s kernels, spins for %g s",
              self->job.rank, self->job.size, kernels_name(kernels), chosen->spin);
    return DDP_OK;
}

ddp_status context_create(const ddp_comm_options *options, context **created) {
    context *self = calloc(1, sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot create a context");
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->progress_needed, NULL);
    pthread_cond_init(&self->callback_needed, NULL);
    self->references = 1;
    self->interrupted = options->interrupted;
    self->interrupted_user = options->interrupted_user;

    ddp_status status = set_up(self, options);
    if (status == DDP_OK) {
        *created = self;
    } else {
        context_stop(self);
        context_release(self);
    }
    return status;
}

void context_stop(context *self) {
    context_lock(self);
    self->is_stopping = true;
    bool has_callback_thread = self->has_callback_thread;
    bool is_callback_thread = callbacks_run_here_locked(self);
    pthread_cond_signal(&self->progress_needed);
    pthread_cond_signal(&self->callback_needed);
    if (self->bell) doorbell_ring(self->bell);
    context_unlock(self);

    if (self->has_progress_thread) pthread_join(self->progress_thread, NULL);
    if (is_callback_thread) {
        pthread_detach(self->callback_thread);
    } else if (has_callback_thread) {
        pthread_join(self->callback_thread, NULL);
    }
    if (self->engine) self->engine->functions->destroy(self->engine);
    if (self->neighbours) neighbours_destroy(self->neighbours);
    self->engine = NULL;
    self->neighbours = NULL;
}

void context_release(context *self) {
    if (atomic_fetch_sub(&self->references, 1) != 1) return;
    while (self->spare_handles) {
        ddp_work *spare = self->spare_handles;
        self->spare_handles = spare->next;
        free(spare);
    }
    if (self->arena) arena_release(self->arena);
    free(self->job.members);
    pthread_cond_destroy(&self->callback_needed);
    pthread_cond_destroy(&self->progress_needed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}
