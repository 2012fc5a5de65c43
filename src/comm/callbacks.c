#include "comm/callbacks.h"

#include "comm/comm.h"

void callbacks_post_locked(ddp_comm *comm, callback *posted) {
    context *self = comm->context;
    posted->next = NULL;
    posted->comm = comm;
    comm_retain(comm);
    comm->waiting_callbacks++;
    *(self->callbacks ? &self->callbacks_tail->next : &self->callbacks) = posted;
    self->callbacks_tail = posted;
    pthread_cond_signal(&self->callback_needed);
}

bool callbacks_run_here_locked(const context *self) {
    return self->has_callback_thread && pthread_equal(pthread_self(), self->callback_thread);
}

bool callbacks_run_one_locked(context *self) {
    if (!self->callbacks) return false;
    callback oldest = *self->callbacks;
    self->callbacks = oldest.next;
    context_unlock(self);
    oldest.run(oldest.owner);
    context_lock(self);
    if (--oldest.comm->waiting_callbacks == 0 && oldest.comm->is_destroyed)
        doorbell_ring(self->bell);
    comm_release(oldest.comm); /* the thread has its own reference to the context */
    return true;
}

void callbacks_serve(context *self) {
    context_lock(self);
    for (;;) {
        if (callbacks_run_one_locked(self)) continue;
        if (self->is_stopping) break;
        pthread_cond_wait(&self->callback_needed, &self->lock);
    }
    self->has_callback_thread = false;
    context_unlock(self);
}
