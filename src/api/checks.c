#include "api/checks.h"

#include <inttypes.h>
#include <string.h>

#include "base/dtype.h"

/* No struct will grow to this, so a larger size is uninitialised memory. */
enum { LARGEST_STRUCT = 4096 };

static ddp_status read_size(const void *theirs, const char *function, const char *argument,
                            size_t *size) {
    memcpy(size, theirs, sizeof *size);
    if (*size >= sizeof *size && *size <= LARGEST_STRUCT) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: %s->struct_size is %zu. Zero the struct, then set it to its sizeof.",
                       function, argument, *size);
}

ddp_status check_struct_size(const void *theirs, const char *function, const char *argument) {
    size_t size = 0;
    return read_size(theirs, function, argument, &size);
}

ddp_status read_struct(void *ours, size_t our_size, const void *theirs, const char *function,
                       const char *argument) {
    memset(ours, 0, our_size);
    size_t size = 0;
    if (theirs) {
        ddp_status status = read_size(theirs, function, argument, &size);
        if (status != DDP_OK) return status;
        memcpy(ours, theirs, size_min(size, our_size));
    }
    for (size_t at = our_size; at < size; at++) {
        if (((const char *)theirs)[at] == 0) continue;
        return status_fail(DDP_ERROR_UNSUPPORTED,
                           "%s: %s sets a field at byte %zu that this libddp does not know. Zero "
                           "the struct first, or upgrade the library.",
                           function, argument, at);
    }
    memcpy(ours, &our_size, sizeof our_size);
    return DDP_OK;
}

ddp_status write_struct(void *theirs, const void *ours, size_t our_size, const char *function,
                        const char *argument) {
    size_t size = 0;
    ddp_status status = check_not_null(theirs, function, argument);
    if (status == DDP_OK) status = read_size(theirs, function, argument, &size);
    if (status != DDP_OK) return status;
    memset(theirs, 0, size);
    memcpy(theirs, ours, size_min(size, our_size));
    memcpy(theirs, &size, sizeof size);
    return DDP_OK;
}

ddp_status check_known_bits(uint64_t bits, uint64_t known, const char *function,
                            const char *field) {
    if (!(bits & ~known)) return DDP_OK;
    return status_fail(DDP_ERROR_UNSUPPORTED,
                       "%s: %s is %#" PRIx64 ", with bits that this libddp does not know. Zero the "
                       "struct first, or upgrade the library.",
                       function, field, bits);
}

ddp_status check_known_device(ddp_device_type type, const char *function) {
    if (type == DDP_DEVICE_HOST || type == DDP_DEVICE_CUDA) return DDP_OK;
    return status_fail(DDP_ERROR_UNSUPPORTED,
                       "%s: device_type is %d. Pass DDP_DEVICE_HOST or DDP_DEVICE_CUDA.", function,
                       type);
}

ddp_status check_timeout(double seconds, const char *function) {
    if (seconds >= 0) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: timeout_seconds is %g. Give a time above 0, or 0 for the default.",
                       function, seconds);
}

ddp_status check_rank(const ddp_comm *comm, int32_t rank, const char *function,
                      const char *argument) {
    if (rank >= 0 && rank < comm->size) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT, "%s: %s %d is not a rank from 0 to %d.", function,
                       argument, rank, comm->size - 1);
}
