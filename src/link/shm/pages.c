#include "link/shm/pages.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/machine.h"
#include "base/status.h"
#include "link/shm/arena_file.h"

/* Linux 5.14 and 6.1; older headers lack the names, and older kernels answer EINVAL. */
enum { ADVICE_POPULATE_WRITE = 23, ADVICE_COLLAPSE = 25 };

ddp_status pages_check_available(size_t bytes) {
    if (bytes < 16 * MIB) return DDP_OK; /* not worth reading three files for */
    uint64_t available = machine_memory_available();
    if (bytes <= available && bytes <= PTRDIFF_MAX / 4) return DDP_OK;
    return status_fail(DDP_ERROR_RESOURCE,
                       "Cannot allocate %zu bytes of shared memory: this machine or container has "
                       "%" PRIu64 " available. Use less, or raise the container's memory limit.",
                       bytes, available);
}

/* A write that changes nothing, even while another thread writes. */
static void touch(char *data, size_t bytes, size_t stride) {
    for (size_t at = 0; at < bytes; at += stride) {
        atomic_fetch_add_explicit((volatile _Atomic char *)(data + at), 0, memory_order_relaxed);
    }
}

static int fault_in(char *data, size_t bytes) {
    while (madvise(data, bytes, ADVICE_POPULATE_WRITE) != 0) {
        if (errno == EINTR) continue;
        if (errno == ENOMEM || errno == EFAULT) return ENOMEM;
        touch(data, bytes, (size_t)getpagesize());
        break;
    }
    return 0;
}

ddp_status pages_populate(char *data, size_t bytes) {
    /* Shared memory gets no huge pages by default, but does on request once a page of each is
     * there. They spare the neighbours page faults and TLB misses. */
    size_t whole = bytes / ARENA_HUGE_PAGE * ARENA_HUGE_PAGE;
    if (whole > 0 && (uintptr_t)data % ARENA_HUGE_PAGE == 0) {
        touch(data, whole, ARENA_HUGE_PAGE);
        madvise(data, whole, ADVICE_COLLAPSE);
    }
    int error = fault_in(data, bytes);
    if (error == 0) return DDP_OK;
    return status_fail_errno(error, "Cannot allocate %zu bytes of shared memory", bytes);
}

void pages_discard(char *data, size_t bytes) {
    if (madvise(data, bytes, MADV_REMOVE) != 0) memset(data, 0, bytes);
}

bool pages_map_privately(char *data, size_t bytes, int fd, uint64_t offset) {
    return mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, fd,
                (off_t)offset) != MAP_FAILED;
}

static void punch(int fd, uint64_t offset, size_t bytes) {
    fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)bytes);
}

void pages_detach(char *data, size_t bytes, int fd, uint64_t offset, bool keeps_file) {
    if (!pages_map_privately(data, bytes, fd, offset)) return;
    /* Piece by piece, so that a failure for lack of memory does not need twice as much. */
    const size_t piece = 16 * MIB;
    for (size_t at = 0; at < bytes; at += piece) {
        size_t length = size_min(piece, bytes - at);
        if (fault_in(data + at, length) == 0 && !keeps_file) punch(fd, offset + at, length);
    }
}

void pages_discard_detached(char *data, size_t bytes, int fd, uint64_t offset) {
    madvise(data, bytes, MADV_DONTNEED);
    punch(fd, offset, bytes);
}
