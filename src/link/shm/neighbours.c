#include "link/shm/neighbours.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/status.h"
#include "control/liveness.h"

typedef struct {
    char *base;
    uint64_t end;
} mapping;

typedef struct {
    int fd;
    bool in_this_process;
    arena_header *header;
    atomic_int mapping_count; /* entries below it never change, so readers need no lock */
    mapping mappings[ARENA_SEGMENTS];
} neighbour;

struct neighbours {
    neighbours *next;
    bool is_destroyed;
    int size;
    int *places;       /* by rank; they follow the neighbours in memory */
    neighbour ranks[]; /* by place */
};

static pthread_mutex_t all_lock = PTHREAD_MUTEX_INITIALIZER;
static neighbours *all;

static void lock(void) { pthread_mutex_lock(&all_lock); }
static void unlock(void) { pthread_mutex_unlock(&all_lock); }

static void close_file(neighbour *peer) {
    if (peer->fd >= 0) close(peer->fd);
    peer->fd = -1;
}

static void close_files(neighbours *self) {
    for (int place = 0; place < self->size; place++) close_file(&self->ranks[place]);
}

static void disown_in_child(void) {
    for (neighbours *self = all; self; self = self->next) close_files(self);
    all = NULL;
    unlock();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock, unlock, disown_in_child);
}

static uint64_t start_of(const neighbour *peer, int index) {
    return index == 0 ? 0 : peer->mappings[index - 1].end;
}

static ddp_status refuse_range(int rank) {
    return status_fail(DDP_ERROR_SYSTEM,
                       "Rank %d named shared memory that it does not have. Look for a write beyond "
                       "the end of a buffer on that rank.",
                       rank);
}

static ddp_status map_next_segment(neighbour *peer, int rank) {
    int index = atomic_load(&peer->mapping_count);
    if (index == ARENA_SEGMENTS) return refuse_range(rank);
    uint64_t start = start_of(peer, index);
    uint64_t end = 0;
    if (index > 0) {
        end = atomic_load(&peer->header->segment_ends[index]);
    } else if (pread(peer->fd, &end, sizeof end, offsetof(arena_header, segment_ends)) < 0) {
        return refuse_range(rank);
    }
    /* The file cannot shrink, so what lies within it now can never fault. */
    struct stat file;
    if (end <= start || end % ARENA_HUGE_PAGE != 0 || fstat(peer->fd, &file) != 0 ||
        end > (uint64_t)file.st_size) {
        return refuse_range(rank);
    }
    char *base = arena_file_map(peer->fd, start, end - start);
    if (!base) return status_fail_errno(errno, "Cannot map the shared memory of rank %d", rank);
    madvise(base, end - start, MADV_DONTFORK);
    peer->mappings[index] = (mapping){base, end};
    atomic_store(&peer->mapping_count, index + 1);
    return DDP_OK;
}

static ddp_status map_header(neighbour *peer, int rank, const arena_header *own) {
    int seals = fcntl(peer->fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK)) return refuse_range(rank);
    ddp_status status = map_next_segment(peer, rank);
    if (status != DDP_OK) return status;
    peer->header = (void *)peer->mappings[0].base;
    peer->in_this_process = peer->header->process == own->process;
    return DDP_OK;
}

ddp_status neighbours_create(arena *own, const job *joined, neighbours **created) {
    size_t count = 1;
    for (int rank = 0; rank < joined->size; rank++) count += joined->members[rank].memory_fd >= 0;
    neighbours *self = calloc(1, sizeof *self + count * sizeof *self->ranks +
                                     (size_t)joined->size * sizeof *self->places);
    if (!self) {
        for (int rank = 0; rank < joined->size; rank++) {
            if (joined->members[rank].memory_fd >= 0) close(joined->members[rank].memory_fd);
        }
        return status_fail_errno(ENOMEM, "Cannot list the other ranks' memory");
    }
    self->places = (int *)&self->ranks[count];
    for (int rank = 0; rank < joined->size; rank++) {
        int fd = joined->members[rank].memory_fd;
        self->places[rank] = fd >= 0 || rank == joined->rank ? self->size++ : -1;
        if (self->places[rank] >= 0) self->ranks[self->places[rank]].fd = fd;
    }
    self->ranks[self->places[joined->rank]].header = arena_get_header(own);
    self->ranks[self->places[joined->rank]].in_this_process = true;

    lock();
    self->next = all;
    all = self;
    ddp_status status = DDP_OK;
    for (int rank = 0; rank < joined->size && status == DDP_OK; rank++) {
        if (rank == joined->rank || self->places[rank] < 0) continue;
        status = map_header(&self->ranks[self->places[rank]], rank, arena_get_header(own));
    }
    unlock();
    if (status == DDP_OK) {
        *created = self;
    } else {
        neighbours_destroy(self);
    }
    return status;
}

/* Closing the file of a rank that is another thread of this process would drop the lock that shows
 * it alive. Such files stay open, and their list stays here, until no communicator is left. */
static void free_destroyed(void) {
    bool any_lives = false;
    for (const neighbours *self = all; self; self = self->next) any_lives |= !self->is_destroyed;
    for (neighbours **link = &all; *link;) {
        neighbours *self = *link;
        bool holds_files = false;
        for (int place = 0; place < self->size; place++) holds_files |= self->ranks[place].fd >= 0;
        if (!self->is_destroyed || (any_lives && holds_files)) {
            link = &self->next;
            continue;
        }
        *link = self->next;
        close_files(self);
        free(self);
    }
}

void neighbours_destroy(neighbours *self) {
    lock();
    for (int place = 0; place < self->size; place++) {
        neighbour *peer = &self->ranks[place];
        for (int i = 0; i < peer->mapping_count; i++) {
            munmap(peer->mappings[i].base, peer->mappings[i].end - start_of(peer, i));
        }
        if (!peer->in_this_process) close_file(peer);
    }
    self->is_destroyed = true;
    free_destroyed();
    unlock();
}

int neighbours_count(const neighbours *self) { return self->size; }
int neighbours_place(const neighbours *self, int rank) { return self->places[rank]; }

arena_header *neighbours_header(const neighbours *self, int rank) {
    return self->ranks[self->places[rank]].header;
}

ddp_status neighbours_resolve(neighbours *self, int rank, uint64_t offset, size_t bytes,
                              char **data) {
    neighbour *peer = &self->ranks[self->places[rank]];
    for (int index = 0;; index++) {
        if (index == atomic_load(&peer->mapping_count)) {
            lock();
            bool is_mapped = index < atomic_load(&peer->mapping_count);
            ddp_status status = is_mapped ? DDP_OK : map_next_segment(peer, rank);
            unlock();
            if (status != DDP_OK) return status;
        }
        const mapping *part = &peer->mappings[index];
        if (offset >= part->end) continue;
        if (bytes > part->end - offset) return refuse_range(rank);
        *data = part->base + (offset - start_of(peer, index));
        return DDP_OK;
    }
}

bool neighbours_has_exited(const neighbours *self, int rank) {
    const neighbour *peer = &self->ranks[self->places[rank]];
    return !peer->in_this_process && liveness_has_exited(peer->fd);
}

bool neighbours_are_crowded(const neighbours *self) {
    cpu_set_t any;
    CPU_ZERO(&any);
    for (int place = 0; place < self->size; place++) {
        if (self->size > self->ranks[place].header->cpu_quota) return true;
        CPU_OR(&any, &any, &self->ranks[place].header->cpus);
    }
    return self->size > CPU_COUNT(&any);
}
