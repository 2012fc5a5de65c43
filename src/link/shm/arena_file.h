/* The layout of a rank's memory file, which its owner and its neighbours both map.
 *
 * The file is sealed against shrinking and grows by segments, each mapped whole. Neighbours map a
 * new one from the descriptor that they already hold, so growth needs no message. */
#ifndef DDP_LINK_SHM_ARENA_FILE_H
#define DDP_LINK_SHM_ARENA_FILE_H

#include <sched.h>
#include <stdalign.h>

#include "base/numbers.h"
#include "link/shm/doorbell.h"

/* Segments start at multiples of this in the file and in memory, so that huge pages fit. */
#define ARENA_HUGE_PAGE (2 * MIB)
#define ARENA_FIRST_SEGMENT (2 * MIB)

/* Zeroed space at a place that all ranks know, for the first channel's mailbox. */
#define ARENA_ROOT_OFFSET (4 * KIB)
#define ARENA_ROOT_BYTES (60 * KIB)

enum { ARENA_SEGMENTS = 256 };

typedef struct arena_header {
    alignas(128) doorbell bell;
    alignas(128) _Atomic uint64_t segment_ends[ARENA_SEGMENTS]; /* 0 after the last */
    uint64_t process; /* random; pids can repeat across pid namespaces */
    cpu_set_t cpus;   /* on which the owner may run */
} arena_header;

_Static_assert(sizeof(arena_header) <= ARENA_ROOT_OFFSET, "the header ends before the root");

/* Maps one segment for reading and writing. Returns NULL with errno set. */
char *arena_file_map(int fd, uint64_t offset, size_t bytes);

#endif
