#include "link/shm/arena_file.h"

#include <errno.h>
#include <sys/mman.h>

char *arena_file_map(int fd, uint64_t offset, size_t bytes) {
    size_t reserved = bytes + ARENA_HUGE_PAGE;
    char *room =
        mmap(NULL, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) return NULL;
    size_t before = size_round_up((uintptr_t)room, ARENA_HUGE_PAGE) - (uintptr_t)room;
    char *base = room + before;
    if (mmap(base, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, (off_t)offset) ==
        MAP_FAILED) {
        int error = errno;
        munmap(room, reserved);
        errno = error;
        return NULL;
    }
    if (before > 0) munmap(room, before);
    munmap(base + bytes, ARENA_HUGE_PAGE - before);
    return base;
}
