#include "link/ucx/headroom.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/status.h"
#include "base/thread.h"
#include "link/ucx/descriptors.h"
#include "link/ucx/library.h"

/* For UCX's code, worker and first buffers, and for the connections to a few ranks. */
enum { DESCRIPTORS = 32, MEBIBYTES = 48 };

enum { MOST_LISTENERS = 64 };

static ddp_status check_descriptors(void) {
    int taken[DESCRIPTORS];
    int count = 0;
    while (count < DESCRIPTORS && (taken[count] = eventfd(0, EFD_CLOEXEC)) >= 0) count++;
    int error = count < DESCRIPTORS ? errno : 0;
    while (count > 0) close(taken[--count]);
    if (!error) return DDP_OK;
    return status_fail_errno(error, "Cannot start UCX, which needs %d descriptors", DESCRIPTORS);
}

static void *do_nothing(void *argument) { return argument; }

ddp_status ucx_check_headroom(void) {
    ddp_status status = check_descriptors();
    if (status != DDP_OK) return status;
    void *room = mmap(NULL, MEBIBYTES * MIB, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) {
        return status_fail_errno(errno, "Cannot start UCX, which needs %d MiB", MEBIBYTES);
    }
    pthread_t thread;
    status = thread_start(do_nothing, NULL, "ddp-ucx", &thread);
    if (status == DDP_OK) pthread_join(thread, NULL);
    munmap(room, MEBIBYTES * MIB);
    return status;
}

int ucx_shortage_in(const char *message) {
    if (strstr(message, strerror(EMFILE)) || strstr(message, "(ulimit -n)")) return EMFILE;
    return strstr(message, "Failed to allocate memory pool") ? ENOMEM : 0;
}

/* After a failed accept UCX closes its listener but keeps the handler, and aborts when that next
 * runs. It does not say which listener, and any other would fail in the same way. */
void ucx_prepare_for_shortage(const char *message) {
    static atomic_flag is_busy = ATOMIC_FLAG_INIT; /* two threads would wait for each other */
    if (!strstr(message, "accept()") || atomic_flag_test_and_set(&is_busy)) return;
    int listeners[MOST_LISTENERS];
    for (int i = ucx_sockets_list_listeners(listeners, MOST_LISTENERS) - 1; i >= 0; i--) {
        ucx.ucs_async_remove_handler(listeners[i], true);
        shutdown(listeners[i], SHUT_RDWR);
    }
    atomic_flag_clear(&is_busy);
}
