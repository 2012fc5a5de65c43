#include "link/shm/arena.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/machine.h"
#include "base/status.h"
#include "control/liveness.h"
#include "link/shm/pages.h"

typedef struct {
    char *base;
    uint64_t start, end;
} segment;

enum { SIZE_CLASSES = 64 };

struct arena {
    arena *next;
    int fd;
    int references;
    bool inherited;
    int segment_count;
    segment segments[ARENA_SEGMENTS];
    arena_block **blocks; /* by offset; the gaps are free */
    size_t block_count, block_capacity;
    /* By the highest bit of a block's size: where the search for a gap resumes, so that many
     * allocations do not each pass all the earlier ones. */
    uint64_t resume_at[SIZE_CLASSES];
};

/* One lock for all arenas: ddp_mem_free and fork have to see them all, and it is held briefly. */
static pthread_mutex_t arenas_lock = PTHREAD_MUTEX_INITIALIZER;
static arena *arenas;
static uint64_t this_process;

static void lock(void) { pthread_mutex_lock(&arenas_lock); }
static void unlock(void) { pthread_mutex_unlock(&arenas_lock); }

int arena_fd(const arena *self) { return self->fd; }
arena_header *arena_get_header(const arena *self) { return (void *)self->segments[0].base; }
bool arena_is_inherited(const arena *self) { return self->inherited; }

/* The index of the first block that starts beyond the offset. */
static size_t first_block_after(const arena *self, uint64_t offset) {
    size_t low = 0;
    size_t high = self->block_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (self->blocks[middle]->offset <= offset) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static void disown_in_child(void) {
    for (arena *self = arenas; self; self = self->next) {
        if (self->inherited) continue;
        self->inherited = true;
        for (size_t i = 0; i < self->block_count; i++) {
            const arena_block *block = self->blocks[i];
            if (block->detached) continue;
            pages_map_privately(block->data, block->bytes, self->fd, block->offset);
        }
        close(self->fd);
    }
    this_process = 0;
    unlock();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock, unlock, disown_in_child);
}

static uint64_t identify_process(void) {
    if (this_process == 0) {
        double now = clock_now();
        uint64_t random = 0;
        if (getrandom(&random, sizeof random, GRND_NONBLOCK) < 0) random = 0;
        this_process = hash_bytes(random + (uint64_t)getpid(), &now, sizeof now);
    }
    return this_process;
}

/* Returns an errno value. */
static int add_segment(arena *self, size_t bytes) {
    if (self->segment_count == ARENA_SEGMENTS) return ENOMEM;
    uint64_t start = self->segment_count ? self->segments[self->segment_count - 1].end : 0;
    uint64_t end = start + bytes;
    /* Growing beyond this limit would raise SIGXFSZ, which kills. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && end > limit.rlim_cur) return EFBIG;

    char *base = arena_file_map(self->fd, start, bytes);
    if (!base) return errno;
    if (ftruncate(self->fd, (off_t)end) != 0) {
        int error = errno;
        munmap(base, bytes);
        return error;
    }
    self->segments[self->segment_count] = (segment){base, start, end};
    atomic_store(&arena_get_header(self)->segment_ends[self->segment_count++], end);
    return 0;
}

static void destroy(arena *self) {
    for (int i = 0; i < self->segment_count; i++) {
        munmap(self->segments[i].base, self->segments[i].end - self->segments[i].start);
    }
    for (size_t i = 0; i < self->block_count; i++) free(self->blocks[i]);
    if (self->fd >= 0) close(self->fd);
    free((void *)self->blocks);
    free(self);
}

static bool is_limited(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

static ddp_status open_file(arena *self) {
    self->fd = memfd_create("libddp", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (self->fd < 0 || fcntl(self->fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0) {
        return status_fail_errno(errno, "Cannot create a shared memory file");
    }
    bool is_tight = is_limited(RLIMIT_AS) || is_limited(RLIMIT_FSIZE);
    int error = add_segment(self, is_tight ? ARENA_HUGE_PAGE : ARENA_FIRST_SEGMENT);
    if (error) return status_fail_errno(error, "Cannot map shared memory");

    arena_header *header = arena_get_header(self);
    header->process = identify_process();
    header->cpu_quota = machine_cpu_quota();
    if (sched_getaffinity(0, sizeof header->cpus, &header->cpus) != 0) {
        memset(&header->cpus, 0xFF, sizeof header->cpus); /* more CPUs than the mask holds */
    }
    return liveness_announce(self->fd);
}

ddp_status arena_create(arena **created) {
    arena *self = calloc(1, sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot create an arena");
    self->references = 1;
    lock();
    ddp_status status = open_file(self);
    if (status == DDP_OK) {
        self->next = arenas;
        arenas = self;
        *created = self;
    } else {
        destroy(self);
    }
    unlock();
    return status;
}

void arena_release(arena *self) {
    lock();
    if (--self->references == 0) {
        arena **link = &arenas;
        while (*link != self) link = &(*link)->next;
        *link = self->next;
        destroy(self);
    }
    unlock();
}

/* Sets the block's offset and address to the first gap that holds it, after the last block that
 * starts at or before `start`. */
static bool find_gap(const arena *self, arena_block *block, uint64_t start) {
    size_t page = (size_t)getpagesize();
    size_t alignment = block->bytes >= ARENA_HUGE_PAGE ? ARENA_HUGE_PAGE : page;
    size_t next = first_block_after(self, start);
    const arena_block *passed = next > 0 ? self->blocks[next - 1] : NULL;
    uint64_t lowest =
        passed ? passed->offset + passed->bytes : ARENA_ROOT_OFFSET + ARENA_ROOT_BYTES;
    for (int i = 0; i < self->segment_count; i++) {
        const segment *part = &self->segments[i];
        uint64_t at = size_max(part->start, lowest);
        for (;; next++) {
            bool is_last = next == self->block_count || self->blocks[next]->offset >= part->end;
            at = size_round_up(at, alignment);
            if (at + block->bytes <= (is_last ? part->end : self->blocks[next]->offset)) {
                block->offset = at;
                block->data = part->base + (at - part->start);
                return true;
            }
            if (is_last) break;
            at = self->blocks[next]->offset + self->blocks[next]->bytes;
        }
    }
    return false;
}

/* Returns an errno value. */
static int place(arena *self, arena_block *block) {
    if (self->block_count == self->block_capacity) {
        size_t capacity = size_max(16, 2 * self->block_capacity);
        void *grown = realloc((void *)self->blocks, capacity * sizeof *self->blocks);
        if (!grown) return ENOMEM;
        self->blocks = (arena_block **)grown;
        self->block_capacity = capacity;
    }
    uint64_t *resume_at = &self->resume_at[SIZE_CLASSES - 1 - __builtin_clzl(block->bytes)];
    if (!find_gap(self, block, *resume_at) && !find_gap(self, block, 0)) {
        /* Doubling keeps segments few, and costs only address space. Under a limit, ask for less.
         */
        size_t needed = size_round_up(block->bytes, ARENA_HUGE_PAGE);
        size_t doubled = self->segments[self->segment_count - 1].end;
        int error = doubled > needed ? add_segment(self, doubled) : ENOMEM;
        if (error) error = add_segment(self, needed);
        if (error) return error;
        find_gap(self, block, 0);
    }
    *resume_at = block->offset;
    size_t index = first_block_after(self, block->offset);
    memmove((void *)&self->blocks[index + 1], (void *)&self->blocks[index],
            (self->block_count++ - index) * sizeof *self->blocks);
    self->blocks[index] = block;
    self->references++;
    return 0;
}

ddp_status arena_allocate(arena *self, size_t bytes, arena_block **block) {
    ddp_status status = pages_check_available(bytes);
    if (status != DDP_OK) return status;
    arena_block *made = malloc(sizeof *made);
    int error = ENOMEM;
    if (made) {
        *made = (arena_block){.bytes = size_round_up(size_max(bytes, 1), (size_t)getpagesize()),
                              .owner = self,
                              .references = 1};
        lock();
        error = place(self, made);
        unlock();
    }
    if (error) {
        free(made);
        return status_fail_errno(error, "Cannot allocate %zu bytes of shared memory", bytes);
    }
    status = pages_populate(made->data, made->bytes);
    if (status == DDP_OK) {
        *block = made;
    } else {
        arena_block_release(made);
    }
    return status;
}

void arena_block_release(arena_block *block) {
    arena *self = block->owner;
    lock();
    bool was_last = --block->references == 0;
    unlock();
    if (!was_last) return;

    if (block->detached) {
        pages_discard_detached(block->data, block->bytes, self->fd, block->offset);
    } else {
        pages_discard(block->data, block->bytes);
        lock();
        size_t after = first_block_after(self, block->offset);
        memmove((void *)&self->blocks[after - 1], (void *)&self->blocks[after],
                (self->block_count-- - after) * sizeof *self->blocks);
        for (int i = 0; i < SIZE_CLASSES; i++)
            self->resume_at[i] = size_min(self->resume_at[i], block->offset);
        unlock();
        free(block);
    }
    arena_release(self);
}

bool arena_block_is_unused(const arena_block *block) {
    lock();
    bool is_unused = block->references == 1;
    unlock();
    return is_unused;
}

void arena_block_forget(arena_block *block) { arena_release(block->owner); }

/* The live block in which the address lies. */
static arena_block *block_at(const arena *self, uintptr_t address) {
    for (int i = 0; i < self->segment_count; i++) {
        const segment *part = &self->segments[i];
        uint64_t within = address - (uintptr_t)part->base;
        if (within >= part->end - part->start) continue;
        size_t after = first_block_after(self, part->start + within);
        if (after == 0) return NULL;
        arena_block *block = self->blocks[after - 1];
        bool holds = part->start + within - block->offset < block->bytes;
        return holds && block->references > 0 ? block : NULL;
    }
    return NULL;
}

arena_block *arena_find(arena *self, const void *data, size_t bytes) {
    lock();
    arena_block *block = block_at(self, (uintptr_t)data);
    if (block && !block->detached &&
        bytes <= block->bytes - (size_t)((const char *)data - block->data)) {
        block->references++;
    } else {
        block = NULL;
    }
    unlock();
    return block;
}

void arena_block_detach(arena_block *block) {
    /* Under the lock throughout: a second failed operation on the block must not complete early. */
    lock();
    /* Beyond its owner and the caller, another communicator may have shown it to its own ranks. */
    bool is_read_by_others = block->references > 2;
    if (!block->detached) {
        pages_detach(block->data, block->bytes, block->owner->fd, block->offset, is_read_by_others);
    }
    block->detached = true;
    unlock();
}

bool arena_block_is_detached(const arena_block *block) {
    lock();
    bool is_detached = block->detached;
    unlock();
    return is_detached;
}

ddp_status arena_allocate_for_user(arena *self, size_t bytes, void **data) {
    arena_block *block = NULL;
    ddp_status status = arena_allocate(self, bytes, &block);
    if (status != DDP_OK) return status;
    lock();
    block->users = true;
    unlock();
    *data = block->data;
    return DDP_OK;
}

ddp_status arena_free_for_user(void *data) {
    lock();
    arena_block *block = NULL;
    for (arena *self = arenas; self && !block; self = self->next) {
        block = block_at(self, (uintptr_t)data);
    }
    bool is_users = block && block->users && block->data == data;
    bool is_inherited = is_users && block->owner->inherited;
    if (is_users && !is_inherited) block->users = false;
    unlock();

    if (!is_users) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "ddp_mem_free: data (%p) did not come from ddp_mem_alloc, or is already "
                           "freed.",
                           data);
    }
    if (is_inherited) {
        return status_fail(DDP_ERROR_FORKED, "ddp_mem_free: this memory belongs to the parent "
                                             "process, and is freed here at exit.");
    }
    arena_block_release(block);
    return DDP_OK;
}
