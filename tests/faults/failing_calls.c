#include "faults/failing_calls.h"

#include <errno.h>
#include <execinfo.h>
#include <glob.h>
#include <netdb.h>
#include <stdatomic.h>

#include "base/hash.h"
#include "base/status.h"
#include "link/ucx/library.h"

enum { MOST_FRAMES = 32, MOST_BLOCKS = 1000 };

static _Thread_local call_paths *armed;
static _Thread_local bool has_failed;
static _Atomic intptr_t blocks[MOST_BLOCKS];

void failing_calls_arm(call_paths *paths) {
    armed = paths;
    has_failed = false;
}

void failing_calls_disarm(void) { armed = NULL; }

static bool should_fail(const char *function) {
    if (!armed || has_failed) return false;
    void *frames[MOST_FRAMES];
    int depth = backtrace(frames, MOST_FRAMES);
    uint64_t path = hash_bytes(0, (const void *)frames, (size_t)depth * sizeof *frames);
    for (int i = 0; i < armed->count; i++) {
        if (armed->failed[i] == path) return false;
    }
    armed->failed[armed->count++ % MOST_CALL_PATHS] = path;
    armed->last = function;
    return has_failed = true;
}

static void replace_block(intptr_t old, intptr_t with) {
    for (int i = 0; old != with && i < MOST_BLOCKS; i++) {
        intptr_t expected = old;
        if (atomic_compare_exchange_strong(&blocks[i], &expected, with)) return;
    }
}

extern const intptr_t data_start[], end[]; /* of the program's static variables */

/* The library keeps a few tables for the life of the process. */
__attribute__((no_sanitize("address", "thread"))) static bool is_in_a_static(int index) {
    for (const intptr_t *word = data_start; word < end; word++) {
        if (*word == blocks[index] && word != (const void *)&blocks[index]) return true;
    }
    return false;
}

int failing_calls_count_leaks(void) {
    int count = 0;
    for (int i = 0; i < MOST_BLOCKS; i++) count += blocks[i] != 0 && !is_in_a_static(i);
    return count;
}

/* ---- UCX, which the library reaches through a table ---- */

static ucx_functions real_ucx;

/* All arguments here are integers or pointers, and so travel in the same six registers. */
#define PARAMETERS intptr_t a, intptr_t b, intptr_t c, intptr_t d, intptr_t e, intptr_t f
#define ARGUMENTS a, b, c, d, e, f
typedef intptr_t any_function(PARAMETERS);

/* clang-format off */
#define UCX_CALLS(X)                                                                               \
    X(ucp_config_read) X(ucp_config_modify) X(ucp_init_version) X(ucp_worker_create)               \
    X(ucp_worker_query) X(ucp_worker_set_am_recv_handler) X(ucp_worker_get_efd) X(ucp_ep_create)   \
    X(ucp_ep_flush_nbx) X(ucp_tag_send_nbx) X(ucp_am_send_nbx)
/* clang-format on */
#define DEFINE(name)                                                                               \
    static intptr_t failing_##name(intptr_t a, intptr_t b, intptr_t c, intptr_t d, intptr_t e,     \
                                   intptr_t f, intptr_t g) {                                       \
        if (should_fail(#name)) return UCX_ERROR_NO_MEMORY;                                        \
        return ((intptr_t (*)(PARAMETERS, intptr_t))(void (*)(void))real_ucx.name)(ARGUMENTS, g);  \
    }
#define INSTALL(name) ucx.name = (__typeof__(ucx.name))(void (*)(void))failing_##name;
UCX_CALLS(DEFINE)

static void stand_in_for_ucx(void) {
    if (real_ucx.ucp_get_version || !ucx.ucp_get_version) return;
    real_ucx = ucx;
    UCX_CALLS(INSTALL)
}

/* ---- libc. CMake has the linker wrap each function that starts a line with WRAP. ---- */

/* NOLINTBEGIN(bugprone-reserved-identifier) */
#define WRAP_AROUND(name, failure, error, afterwards)                                              \
    any_function __real_##name, __wrap_##name;                                                     \
    intptr_t __wrap_##name(PARAMETERS) {                                                           \
        if (should_fail(#name)) {                                                                  \
            errno = (error);                                                                       \
            return (failure);                                                                      \
        }                                                                                          \
        intptr_t result = __real_##name(ARGUMENTS);                                                \
        afterwards;                                                                                \
        return result;                                                                             \
    }
#define WRAP(name, failure, error) WRAP_AROUND(name, failure, error, )
#define WRAP_ALLOCATION(name, old)                                                                 \
    WRAP_AROUND(name, 0, ENOMEM, if (result && (armed || (old))) replace_block(old, result))

void __real_free(void *data);
void __wrap_free(void *data);
void __wrap_free(void *data) {
    replace_block((intptr_t)data, 0);
    __real_free(data);
}

/* clang-format off */
WRAP_ALLOCATION(malloc, 0)
WRAP_ALLOCATION(calloc, 0)
WRAP_ALLOCATION(realloc, a)
WRAP_ALLOCATION(strdup, 0)
WRAP_AROUND(ucx_load, status_fail(DDP_ERROR_SYSTEM, "no UCX"), 0, stand_in_for_ucx())
WRAP(accept4, -1, ENOMEM)
WRAP(access, -1, EIO)
WRAP(bind, -1, ENOBUFS)
WRAP(connect, -1, ENOBUFS)
WRAP(dlopen, 0, ENOMEM)
WRAP(epoll_create1, -1, EMFILE)
WRAP(epoll_ctl, -1, ENOMEM)
WRAP(eventfd, -1, EMFILE)
WRAP(fallocate, -1, EIO)
WRAP(fcntl, -1, ENOLCK)
WRAP(fopen, 0, EMFILE)
WRAP(fstat, -1, EIO)
WRAP(fstatat, -1, EIO)
WRAP(ftruncate, -1, ENOSPC)
WRAP(getaddrinfo, EAI_MEMORY, ENOMEM)
WRAP(getifaddrs, -1, ENOMEM)
WRAP(getpeername, -1, ENOBUFS)
WRAP(getrandom, -1, ENOSYS)
WRAP(getrlimit, -1, EPERM)
WRAP(getsockname, -1, ENOBUFS)
WRAP(getsockopt, -1, ENOBUFS)
WRAP(glob, GLOB_NOSPACE, ENOMEM)
WRAP(ioctl, -1, EIO)
WRAP(listen, -1, ENOBUFS)
WRAP(madvise, -1, ENOMEM)
WRAP(memfd_create, -1, EMFILE)
WRAP(mmap, -1, ENOMEM)
WRAP(newlocale, 0, ENOMEM)
WRAP(open, -1, EMFILE)
WRAP(open_memstream, 0, ENOMEM)
WRAP(opendir, 0, EMFILE)
WRAP(poll, -1, ENOMEM)
WRAP(ppoll, -1, ENOMEM)
WRAP(pread, -1, EIO)
WRAP(pthread_create, EAGAIN, 0)
WRAP(read, -1, EIO)
WRAP(recv, -1, ENOMEM)
WRAP(recvmsg, -1, ENOMEM)
WRAP(sched_getaffinity, -1, EINVAL)
WRAP(send, -1, ENOBUFS)
WRAP(sendmsg, -1, ENOBUFS)
WRAP(setsockopt, -1, ENOBUFS)
WRAP(socket, -1, EMFILE)
WRAP(stat, -1, EIO)
WRAP(uname, -1, EPERM)
/* clang-format on */
/* NOLINTEND(bugprone-reserved-identifier) */
