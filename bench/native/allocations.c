/* Rank 0 prints how often a bucket step allocates memory, on any thread, once it is warm. This
 * program's malloc and its kin take the place of glibc's, also within libddp. */
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "require.h"

enum { TENSORS = 8, TENSOR_COUNT = 1 << 20, WARM_UP_STEPS = 3, STEPS = 50 };

static atomic_long allocations;

/* NOLINTBEGIN: these names and signatures are glibc's. */
void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *memory, size_t bytes);
void *__libc_memalign(size_t alignment, size_t bytes);

void *malloc(size_t bytes) {
    allocations++;
    return __libc_malloc(bytes);
}

void *calloc(size_t count, size_t size) {
    allocations++;
    return __libc_calloc(count, size);
}

void *realloc(void *memory, size_t bytes) {
    allocations++;
    return __libc_realloc(memory, bytes);
}

void *aligned_alloc(size_t alignment, size_t bytes) {
    allocations++;
    return __libc_memalign(alignment, bytes);
}

int posix_memalign(void **memory, size_t alignment, size_t bytes) {
    *memory = aligned_alloc(alignment, bytes);
    return *memory ? 0 : ENOMEM;
}

void *mmap(void *address, size_t bytes, int protection, int flags, int fd, off_t offset) {
    allocations++;
    return (void *)syscall(SYS_mmap, address, bytes, protection, flags, fd, offset);
}
/* NOLINTEND */

static void step(ddp_buckets *buckets, bool is_async) {
    require_ok(ddp_buckets_begin(buckets, 1, 1, 1));
    for (int32_t i = TENSORS; i-- > 0;) require_ok(ddp_buckets_ready(buckets, i));
    ddp_work *work = NULL;
    require_ok(ddp_buckets_finish(buckets, is_async ? &work : NULL));
    if (is_async) require_ok(ddp_work_wait(work, -1));
    require_ok(ddp_work_release(work));
}

static double allocations_per_step(ddp_buckets *buckets, bool is_async) {
    for (int i = 0; i < WARM_UP_STEPS; i++) step(buckets, is_async);
    long before = allocations;
    for (int i = 0; i < STEPS; i++) step(buckets, is_async);
    return (double)(allocations - before) / STEPS;
}

int main(void) {
    ddp_comm *comm = NULL;
    ddp_buckets *buckets = NULL;
    require_ok(ddp_comm_create(NULL, &comm));
    require_ok(ddp_buckets_create(comm, NULL, &buckets));
    ddp_tensor tensor = {.struct_size = sizeof tensor, .count = TENSOR_COUNT, .dtype = DDP_FLOAT32};
    for (int i = 0; i < TENSORS; i++) require_ok(ddp_buckets_declare(buckets, &tensor, NULL));
    long before_commit = allocations;
    require_ok(ddp_buckets_commit(buckets));
    if (allocations == before_commit) {
        fputs("The counter misses libddp's allocations.\n", stderr);
        return 1;
    }
    double blocking = allocations_per_step(buckets, false);
    double handle = allocations_per_step(buckets, true);
    if (ddp_comm_rank(comm) == 0) printf("blocking %g\nhandle %g\n", blocking, handle);
    require_ok(ddp_buckets_destroy(buckets));
    require_ok(ddp_comm_destroy(comm));
    return 0;
}
