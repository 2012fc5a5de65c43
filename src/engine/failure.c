#include "engine/failure.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/dtype.h"
#include "base/text.h"

void failure_begin(failure *self, ddp_status status, int32_t rank, const collective *call,
                   uint64_t number) {
    *self = (failure){.status = status, .rank = rank};
    if (!call) return;
    self->number = number;
    text_copy(self->operation, sizeof self->operation, signature_name(&call->signature));
    if (call->signature.flags & SIGNATURE_INTERNAL) {
        failure_append(self, "%s: ", call->label);
        return;
    }
    failure_append(self, "%s", self->operation);
    if (number) failure_append(self, " #%" PRIu64, number);
    if (call->signature.label_hash) failure_append(self, " \"%s\"", call->label);
    failure_append(self, ": ");
}

void failure_append(failure *self, const char *format, ...) {
    size_t used = strlen(self->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(self->message + used, sizeof self->message - used, format, arguments);
    va_end(arguments);
}

void failure_append_rank(failure *self, const team *ranks, int32_t rank) {
    int32_t in_job = ranks->job_ranks[rank];
    const job_member *member = &ranks->job->members[in_job];
    failure_append(self, "rank %" PRId32 " (", rank);
    if (in_job != rank) failure_append(self, "rank %" PRId32 " of the job, ", in_job);
    failure_append(self, "%s, pid %" PRId32 ")", member->host, member->pid);
}

bool failure_adopt(failure *self, const failure *theirs, const team *ranks) {
    ddp_status status = theirs->status;
    int32_t culprit = theirs->rank;
    if (status < DDP_ERROR_ARGUMENT) return false;
    *self = (failure){.status = status,
                      .rank = culprit >= 0 && culprit < ranks->size ? culprit : -1,
                      .number = theirs->number};
    text_copy_printable(self->operation, sizeof self->operation, theirs->operation);
    text_copy_printable(self->message, sizeof self->message, theirs->message);
    return true;
}

void failure_describe_local(failure *self, ddp_status status, const team *ranks,
                            const collective *call, uint64_t number) {
    failure_begin(self, status, ranks->rank, call, number);
    failure_append_rank(self, ranks, ranks->rank);
    failure_append(self, " failed: %s", status_message());
}

void failure_describe_loss(failure *self, const team *ranks, const collective *call,
                           uint64_t number, int32_t rank, const char *how, bool has_left_cleanly) {
    bool is_self = rank == ranks->rank;
    failure_begin(self, is_self ? DDP_ERROR_RESOURCE : DDP_ERROR_PEER_LOST, rank, call, number);
    failure_append_rank(self, ranks, rank);
    size_t length = strlen(how);
    bool is_whole = length > 0 && how[length - 1] == '.';
    failure_append(self, " %s%s", how, is_whole ? "" : ".");
    if (is_self || is_whole) return;
    failure_append(self, has_left_cleanly
                             ? " Look for an error on that rank, or for data that ran out early."
                             : " See its own output, or the kernel's log for a kill for lack of "
                               "memory.");
}

void failure_describe_casualty(failure *self, const team *ranks, const collective *call,
                               uint64_t number, const casualty *lost) {
    char how[192] = "";
    if (lost->fate == FATE_CUT_OFF) {
        text_append(how, sizeof how,
                    "cannot be reached from rank %d: its host is down, or the network to it is "
                    "cut. `ddp doctor` tests that.",
                    lost->witness);
    } else {
        text_append(how, sizeof how, "has exited or %s",
                    lost->fate == FATE_CRASHED ? "was killed" : "left the job");
    }
    failure_describe_loss(self, ranks, call, number, lost->rank, how, lost->fate == FATE_ENDED);
}

static void append_witness(failure *self, const team *ranks, const witness *who,
                           const char *label) {
    failure_append_rank(self, ranks, who->rank);
    failure_append(self, " ");
    signature_append_call(self->message, sizeof self->message, &who->signature, label);
}

void failure_describe_mismatch(failure *self, const team *ranks, const collective *call,
                               uint64_t number, const witness *odd, const char *odd_label,
                               const witness *usual, const char *usual_label) {
    failure_begin(self, DDP_ERROR_MISMATCH, odd->rank, call, number);
    append_witness(self, ranks, odd, odd_label);
    failure_append(self, ", but ");
    append_witness(self, ranks, usual, usual_label);
    if (usual->count > 1) failure_append(self, ", as did %" PRId32 " more", usual->count - 1);
    signature but_for_parts = odd->signature;
    but_for_parts.parts_hash = usual->signature.parts_hash;
    if (signature_equals(&but_for_parts, &usual->signature)) {
        failure_append(self, but_for_parts.flags & SIGNATURE_GROUP
                                 ? ". The counts or labels of the calls in their groups differ"
                                 : ". Their counts for each rank differ");
    }
    failure_append(self, ". All ranks must call the same collectives in the same order.");
}

void failure_describe_counts(failure *self, const team *ranks, const collective *call,
                             uint64_t number, int32_t from, size_t sent, size_t expected) {
    size_t element = dtype_size(call->signature.dtype);
    failure_begin(self, DDP_ERROR_MISMATCH, from, call, number);
    failure_append_rank(self, ranks, from);
    failure_append(self, " sends %zu %s values, but ", sent / element,
                   dtype_name(call->signature.dtype));
    failure_append_rank(self, ranks, ranks->rank);
    failure_append(self, " expects %zu from it. Give both ends the same count.",
                   expected / element);
}
