/* The library's own threads. */
#ifndef DDP_BASE_THREAD_H
#define DDP_BASE_THREAD_H

#include <pthread.h>

#include "ddp_abi.h"

/* The thread blocks all signals: the host's belong on the host's threads. */
ddp_status thread_start(void *(*run)(void *), void *argument, const char *name, pthread_t *thread);

#endif
