/* The layout of a rank's memory file, which its owner and its neighbours both map.
 *
 * The file is sealed against shrinking and grows by segments, each mapped whole. Neighbours map a
 * new one from the descriptor that they already hold, so growth needs no message. */
#ifndef DDP_LINK_SHM_ARENA_FILE_H
#define DDP_LINK_SHM_ARENA_FILE_H

#include <sched.h>
#include <stdalign.h>
#include <stdbool.h>

#include "base/limits.h"
#include "base/numbers.h"
#include "link/shm/doorbell.h"

/* Segments start at multiples of this in the file and in memory, so that huge pages fit. */
#define ARENA_HUGE_PAGE (2 * MIB)

/* Costs only address space, and lets thousands of communicators open without a new mapping. Under
 * a limit on address space or file size, the first segment is one huge page. */
#define ARENA_FIRST_SEGMENT (128 * MIB)

/* Zeroed space at a place that all ranks know, for the first channel's mailbox. */
#define ARENA_ROOT_OFFSET (16 * KIB)
#define ARENA_ROOT_BYTES (48 * KIB)

enum { ARENA_SEGMENTS = 256 };

typedef struct arena_header {
    alignas(128) doorbell bell;
    alignas(128) _Atomic uint64_t segment_ends[ARENA_SEGMENTS]; /* 0 after the last */
    uint64_t process; /* random; pids can repeat across pid namespaces */
    cpu_set_t cpus;   /* on which the owner may run */
    int32_t cpu_quota;

    /* The link's. Each neighbour writes where its tube to this rank lies, by its place. */
    alignas(128) _Atomic uint32_t tube_count;
    _Atomic bool has_stopped;
    _Atomic uint64_t tubes[LIMIT_HOST_RANKS];
} arena_header;

_Static_assert(sizeof(arena_header) <= ARENA_ROOT_OFFSET, "the header ends before the root");

/* Maps one segment for reading and writing. Returns NULL with errno set. */
char *arena_file_map(int fd, uint64_t offset, size_t bytes);

#endif
