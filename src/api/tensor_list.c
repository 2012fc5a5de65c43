#include "api/tensor_list.h"

#include <errno.h>
#include <stdlib.h>

#include "api/checks.h"
#include "base/limits.h"

static ddp_status read_tensor(ddp_tensor *ours, const void *theirs, const char *function,
                              const char *argument) {
    size_t bytes = 0;
    ddp_status status = read_struct(ours, sizeof *ours, theirs, function, argument);
    if (status == DDP_OK) status = check_known_device(ours->device_type, function);
    if (status == DDP_OK) status = check_elements(ours->count, ours->dtype, 1, function, &bytes);
    if (status == DDP_OK && bytes > 0)
        status = check_not_null(ours->data, function, "a tensor's data");
    if (!ours->name) ours->name = "";
    return status;
}

ddp_status read_tensor_list(const ddp_tensor *theirs, size_t count, const char *function,
                            const char *argument, ddp_tensor **ours) {
    if (count > LIMIT_TENSORS) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: count is %zu, but one call takes at most %d tensors.", function,
                           count, LIMIT_TENSORS);
    }
    ddp_status status = count > 0 ? check_not_null(theirs, function, argument) : DDP_OK;
    if (status != DDP_OK) return status;
    *ours = calloc(count + 1, sizeof **ours);
    if (!*ours) return status_fail_errno(ENOMEM, "%s: cannot copy the list of tensors", function);
    for (size_t i = 0; status == DDP_OK && i < count; i++) {
        const char *each = (const char *)theirs + i * theirs->struct_size;
        status = read_tensor(&(*ours)[i], each, function, argument);
    }
    return status;
}

ddp_status read_statistics(ddp_statistics *ours, const ddp_statistics *theirs,
                           const char *function) {
    ddp_status status = check_not_null(theirs, function, "statistics");
    if (status == DDP_OK) status = read_struct(ours, sizeof *ours, theirs, function, "statistics");
    if (status != DDP_OK || ours->not_finite) return status;
    if (ours->sum_of_squares >= 0 && ours->max_abs >= 0) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: sum_of_squares is %g and max_abs is %g. Both must be 0 or more, unless "
                       "not_finite is set.",
                       function, ours->sum_of_squares, ours->max_abs);
}

ddp_status check_clip(ddp_clip kind, double limit, const char *function) {
    if (kind < DDP_CLIP_NORM_2 || kind > DDP_CLIP_VALUE) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: kind %d is unknown. Pass a constant such as DDP_CLIP_NORM_2.",
                           function, kind);
    }
    if (limit >= 0) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT, "%s: limit is %g. It must be 0 or more.", function,
                       limit);
}
