#include "base/thread.h"

#include <signal.h>

#include "base/status.h"

ddp_status thread_start(void *(*run)(void *), void *argument, const char *name, pthread_t *thread) {
    sigset_t all;
    sigset_t callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (error) return status_fail_errno(error, "Cannot start a thread");
    pthread_setname_np(*thread, name);
    return DDP_OK;
}
