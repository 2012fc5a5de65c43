/* Checks that the exported functions share. `function` is the caller's name, for the message. */
#ifndef DDP_API_CHECKS_H
#define DDP_API_CHECKS_H

#include "comm/types.h"

static inline ddp_status check_not_null(const void *pointer, const char *function,
                                        const char *argument) {
    if (pointer) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT, "%s: %s is null.", function, argument);
}

/* Not null, and not inherited through fork. */
static inline ddp_status check_comm(const ddp_comm *comm, const char *function) {
    if (!comm) return check_not_null(comm, function, "comm");
    if (!arena_is_inherited(comm->context->arena)) return DDP_OK;
    return status_fail(DDP_ERROR_FORKED,
                       "%s: this process was forked from rank %d and cannot use its handles. "
                       "Communicate from the parent.",
                       function, comm->rank);
}

ddp_status check_struct_size(const void *theirs, const char *function, const char *argument);

/* Copies a caller's struct, of any version, into ours. NULL gives all defaults. */
ddp_status read_struct(void *ours, size_t our_size, const void *theirs, const char *function,
                       const char *argument);

/* Fills a caller's struct, of any version, from ours. */
ddp_status write_struct(void *theirs, const void *ours, size_t our_size, const char *function,
                        const char *argument);

/* An unknown bit is a newer version's, and is refused as a newer field is. */
ddp_status check_known_bits(uint64_t bits, uint64_t known, const char *function, const char *field);

ddp_status check_known_device(ddp_device_type type, const char *function);
ddp_status check_timeout(double seconds, const char *function);
ddp_status check_rank(const ddp_comm *comm, int32_t rank, const char *function,
                      const char *argument);

static inline ddp_status check_dtype(ddp_dtype dtype, const char *function) {
    if (dtype_size(dtype) != 0) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: dtype %d is unknown. Pass a constant such as DDP_FLOAT32.", function,
                       dtype);
}

/* Checks the dtype, and gives the size of `copies` times `count` elements. */
static inline ddp_status check_elements(size_t count, ddp_dtype dtype, size_t copies,
                                        const char *function, size_t *bytes) {
    size_t size = dtype_size(dtype);
    if (size == 0) return check_dtype(dtype, function);
    if (__builtin_mul_overflow(count, size * copies, bytes) || *bytes > PTRDIFF_MAX) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: count %zu of %s is more than can be addressed. Is it a negative "
                           "number, cast to size_t?",
                           function, count, dtype_name(dtype));
    }
    return DDP_OK;
}

#endif
