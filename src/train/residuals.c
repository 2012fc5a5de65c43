/* The memory of error feedback. */
#include <errno.h>
#include <sys/mman.h>

#include "train/buckets.h"

/* Mapped, so that only the parts that this rank carries between hosts ever take memory. */
ddp_status residuals_allocate(ddp_buckets *set, size_t gradient_bytes) {
    bool is_needed = set->options.error_feedback && set->comm->team.hosts.host_count > 1;
    if (!is_needed || gradient_bytes == 0) return DDP_OK;
    char *memory =
        mmap(NULL, gradient_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return status_fail_errno(errno, "Cannot allocate the residuals of error feedback");
    set->residuals = (residuals){memory, gradient_bytes, memory, memory + gradient_bytes / 2};
    return DDP_OK;
}

void residuals_free(residuals *self) {
    if (self->memory) munmap(self->memory, self->bytes);
    *self = (residuals){0};
}

void residuals_keep_next(residuals *self) {
    char *used = self->kept;
    self->kept = self->next;
    self->next = used;
}

ddp_region residuals_region(const ddp_buckets *set, const gradient *tensor) {
    ddp_region region = {.dtype = DDP_BFLOAT16, .bucket = tensor->bucket};
    if (set->residuals.kept && tensor->dtype == DDP_FLOAT32) {
        region.data = set->residuals.kept + tensor->offset / 2;
        region.count = tensor->count;
    }
    return region;
}
