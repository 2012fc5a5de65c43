#include "link/waker.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/status.h"
#include "base/thread.h"

static void *run(void *argument) {
    waker *self = argument;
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
            if (atomic_exchange(&self->has_errand, false)) self->errand();
        }
    }
    return NULL;
}

static bool watch(const waker *self, int operation, int fd, uint32_t events) {
    struct epoll_event event = {.events = events, .data.fd = fd};
    return epoll_ctl(self->poll_fd, operation, fd, &event) == 0;
}

static void close_descriptors(waker *self) {
    if (self->poll_fd >= 0) close(self->poll_fd);
    if (self->nudge_fd >= 0) close(self->nudge_fd);
    self->bell = NULL;
}

ddp_status waker_start(waker *self, int watched_fd, doorbell *bell, void (*errand)(void)) {
    self->bell = bell;
    self->errand = errand;
    self->watched_fd = watched_fd;
    self->poll_fd = epoll_create1(EPOLL_CLOEXEC);
    self->nudge_fd = self->poll_fd < 0 ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    bool is_watching = self->nudge_fd >= 0 && watch(self, EPOLL_CTL_ADD, self->nudge_fd, EPOLLIN) &&
                       watch(self, EPOLL_CTL_ADD, watched_fd, EPOLLONESHOT);
    ddp_status status = is_watching ? thread_start(run, self, "ddp-network", &self->thread)
                                    : status_fail_errno(errno, "Cannot watch the network");
    if (status != DDP_OK) close_descriptors(self);
    return status;
}

void waker_arm(waker *self) {
    watch(self, EPOLL_CTL_MOD, self->watched_fd, EPOLLIN | EPOLLONESHOT);
}

void waker_run_errand(waker *self) {
    atomic_store(&self->has_errand, true);
    eventfd_write(self->nudge_fd, 1);
}

void waker_stop(waker *self) {
    if (!self->bell) return;
    atomic_store(&self->is_stopping, true);
    eventfd_write(self->nudge_fd, 1);
    pthread_join(self->thread, NULL);
    if (atomic_load(&self->has_errand)) self->errand();
    close_descriptors(self);
}
