#include "link/ucx/waker.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/status.h"
#include "base/thread.h"
#include "link/ucx/ucx_log.h"

static void *run(void *argument) {
    ucx_waker *self = argument;
    while (!atomic_load(&self->is_stopping)) {
        struct epoll_event event;
        int count = epoll_wait(self->poll_fd, &event, 1, -1);
        if (count < 0 && errno != EINTR) break; /* sleepers still wake at each tick */
        if (count <= 0) continue;
        if (event.data.fd == self->watched_fd) {
            doorbell_ring(self->bell);
        } else {
            eventfd_t nudges;
            eventfd_read(self->nudge_fd, &nudges);
            /* UCX complains of every peer that leaves, and on_lost says what matters. */
            ucx_log_flush(DDP_LOG_DEBUG);
        }
    }
    return NULL;
}

static bool watch(const ucx_waker *self, int operation, int fd, uint32_t events) {
    struct epoll_event event = {.events = events, .data.fd = fd};
    return epoll_ctl(self->poll_fd, operation, fd, &event) == 0;
}

static void close_descriptors(ucx_waker *self) {
    if (self->poll_fd >= 0) close(self->poll_fd);
    if (self->nudge_fd >= 0) close(self->nudge_fd);
    self->bell = NULL;
}

ddp_status ucx_waker_start(ucx_waker *self, int watched_fd, doorbell *bell) {
    self->bell = bell;
    self->watched_fd = watched_fd;
    self->poll_fd = epoll_create1(EPOLL_CLOEXEC);
    self->nudge_fd = self->poll_fd < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    bool is_watching = self->nudge_fd >= 0 && watch(self, EPOLL_CTL_ADD, self->nudge_fd, EPOLLIN) &&
                       watch(self, EPOLL_CTL_ADD, watched_fd, EPOLLONESHOT);
    ddp_status status = is_watching ? thread_start(run, self, "ddp-ucx", &self->thread)
                                    : status_fail_errno(errno, "Cannot watch UCX's events");
    if (status != DDP_OK) close_descriptors(self);
    return status;
}

bool ucx_waker_arm(ucx_waker *self) {
    return watch(self, EPOLL_CTL_MOD, self->watched_fd, EPOLLIN | EPOLLONESHOT);
}

void ucx_waker_flush_log(ucx_waker *self) { eventfd_write(self->nudge_fd, 1); }

void ucx_waker_stop(ucx_waker *self) {
    if (!self->bell) return;
    atomic_store(&self->is_stopping, true);
    eventfd_write(self->nudge_fd, 1);
    pthread_join(self->thread, NULL);
    close_descriptors(self);
}
