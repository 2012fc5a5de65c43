#include "comm/context.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/thread.h"
#include "comm/callbacks.h"
#include "comm/device/watch.h"
#include "comm/exit.h"
#include "comm/history.h"
#include "comm/progress.h"
#include "control/socket.h"
#include "engine/p2p/p2p_engine.h"
#include "engine/shm/shm_engine.h"
#include "link/far.h"
#include "link/shm/shm_link.h"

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

static ddp_status start_threads(context *self) {
    ddp_status status =
        thread_start(run_progress_thread, self, "ddp-progress", &self->progress_thread);
    if (status != DDP_OK) return status;
    self->has_progress_thread = true;
    status = thread_start(run_callback_thread, self, "ddp-callbacks", &self->callback_thread);
    if (status != DDP_OK) return status;
    self->has_callback_thread = true;
    self->references++;
    return DDP_OK;
}

static bool has_neighbour_ended(void *user, int rank) {
    return atomic_load(&neighbours_header(user, rank)->has_stopped) ||
           neighbours_has_exited(user, rank);
}

static ddp_status reach_other_ranks(context *self, const ddp_comm_options *options,
                                    const kernel_set *kernels) {
    transport *near = NULL;
    far_link far = {.config = &self->settings, .arena = self->arena};
    const network_opener opener = far_link_opener(&far);
    ddp_status status =
        job_join(options, &self->settings, arena_fd(self->arena), &opener, &self->job);
    if (status == DDP_OK) status = neighbours_create(self->arena, &self->job, &self->neighbours);
    if (status == DDP_OK) status = far_link_set_job(&far, &self->job);
    if (status == DDP_OK)
        status = shm_link_create(&self->job, self->arena, self->neighbours, &near);
    if (status == DDP_OK) {
        self->bell = neighbours_bell(self->neighbours, self->job.rank);
        status = post_create(&self->job, near, far.link, self->bell, kernels, &self->office);
    }
    if (status != DDP_OK && near) near->functions->destroy(near);
    if (status != DDP_OK && far.link) far.link->functions->destroy(far.link);
    return status;
}

static ddp_status set_up(context *self, const ddp_comm_options *options) {
    settings *chosen = &self->settings;
    ddp_status status = settings_read(chosen);
    if (status != DDP_OK) return status;
    log_set_level(chosen->log_level);
    settings_warn_of_unknown();
    sockets_keep_bbr(chosen->keeps_bbr);
    self->victim_card = victim_card_read(chosen);
    if (options->timeout_seconds > 0) chosen->timeout = options->timeout_seconds;
    if (options->token && *options->token) chosen->token = options->token;

    self->token = strdup(chosen->token);
    if (!self->token || (*chosen->timeline && !(self->timeline_folder = strdup(chosen->timeline))))
        return status_fail_errno(ENOMEM, "Cannot create a context");

    const kernel_set *kernels = NULL;
    status = kernels_select(chosen->kernels, &kernels);
    if (status == DDP_OK) status = history_init(&self->history, chosen->history);
    if (status == DDP_OK) status = arena_create(&self->arena);
    if (status == DDP_OK) status = reach_other_ranks(self, options, kernels);
    if (status != DDP_OK) return status;
    bool is_crowded = neighbours_are_crowded(self->neighbours);
    if (is_crowded) {
        self->yield_seconds = chosen->spin;
        chosen->spin = 0;
    }

    status = shm_engine_create(self->arena, self->neighbours, kernels,
                               chosen->thresholds.inline_bytes, is_crowded, &self->shm_engine);
    if (status == DDP_OK) {
        const plan_rules rules = {.choice = chosen->algorithm, .thresholds = chosen->thresholds};
        status = p2p_engine_create(self->office, self->arena, kernels, rules, &self->p2p_engine);
    }
    if (status != DDP_OK) return status;
    post_begin_watch(self->office,
                     &(watch_terms){chosen->heartbeat, has_neighbour_ended, self->neighbours});
    history_calibrate_locked(&self->history);
    exit_guard(self);
    status = start_threads(self);
    if (status != DDP_OK) return status;
    log_write(DDP_LOG_DEBUG,
              "rank %d of %d joined: shared memory among %d, %s kernels, spins for %g s",
              self->job.rank, self->job.size, neighbours_count(self->neighbours),
              kernels_name(kernels), chosen->spin);
    return DDP_OK;
}

ddp_status context_create(const ddp_comm_options *options, context **created) {
    context *self = calloc(1, sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot create a context");
    pthread_mutex_init(&self->lock, NULL);
    pthread_mutex_init(&self->timeline_lock, NULL);
    list_init(&self->in_guarded);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&self->progress_needed, &monotonic);
    pthread_cond_init(&self->watch.needed, &monotonic);
    pthread_condattr_destroy(&monotonic);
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
    while (self->office_users > 0) {
        context_unlock(self);
        sched_yield();
        context_lock(self);
    }
    context_unlock(self);

    watch_stop(self);
    if (self->has_progress_thread) pthread_join(self->progress_thread, NULL);
    if (is_callback_thread) {
        pthread_detach(self->callback_thread);
    } else if (has_callback_thread) {
        pthread_join(self->callback_thread, NULL);
    }
    exit_unguard(self);
    if (self->shm_engine) self->shm_engine->functions->destroy(self->shm_engine);
    if (self->p2p_engine) self->p2p_engine->functions->destroy(self->p2p_engine);
    if (self->office) post_destroy(self->office);
    if (self->neighbours) neighbours_destroy(self->neighbours);
    self->shm_engine = self->p2p_engine = NULL;
    self->office = NULL;
    self->neighbours = NULL;
}

void *context_take_storage(context *self, size_t bytes) {
    context_lock(self);
    void *storage = pool_take(&self->pool, bytes);
    context_unlock(self);
    return storage;
}

void context_give_storage(context *self, void *storage) {
    if (!storage) return;
    context_lock(self);
    pool_give(&self->pool, storage);
    context_unlock(self);
}

void context_release(context *self) {
    if (atomic_fetch_sub(&self->references, 1) != 1) return;
    while (self->spare_handles) {
        ddp_work *spare = self->spare_handles;
        self->spare_handles = spare->next;
        free(spare);
    }
    pool_empty(&self->pool);
    if (self->arena) arena_release(self->arena);
    job_free(&self->job);
    history_free(&self->history);
    free(self->timeline_folder);
    free(self->token);
    pthread_mutex_destroy(&self->timeline_lock);
    pthread_cond_destroy(&self->callback_needed);
    pthread_cond_destroy(&self->progress_needed);
    pthread_cond_destroy(&self->watch.needed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}
