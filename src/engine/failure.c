#include "engine/failure.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

void failure_begin(failure *self, ddp_status status, int32_t rank, const collective *call,
                   uint64_t number) {
    *self = (failure){.status = status, .rank = rank};
    if (!call) return;
    self->number = number;
    text_copy(self->operation, sizeof self->operation, signature_name(&call->signature));
    if (call->signature.is_internal) {
        failure_append(self, "%s: ", call->label);
    } else if (call->signature.label_hash) {
        failure_append(self, "%s #%" PRIu64 " \"%s\": ", self->operation, number, call->label);
    } else {
        failure_append(self, "%s #%" PRIu64 ": ", self->operation, number);
    }
}

void failure_append(failure *self, const char *format, ...) {
    size_t used = strlen(self->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(self->message + used, sizeof self->message - used, format, arguments);
    va_end(arguments);
}

void failure_append_rank(failure *self, const job *joined, int32_t rank) {
    const job_member *member = &joined->members[rank];
    failure_append(self, "rank %" PRId32 " (%s, pid %" PRId32 ")", rank, member->host, member->pid);
}
