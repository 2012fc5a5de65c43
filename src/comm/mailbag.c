#include "comm/mailbag.h"

#include <inttypes.h>
#include <math.h>

#include "base/clock.h"
#include "base/limits.h"
#include "base/text.h"
#include "comm/comm.h"
#include "comm/deadline.h"
#include "comm/history.h"
#include "comm/lateness.h"
#include "comm/queue.h"
#include "comm/runner.h"
#include "comm/work.h"

static bool is_receive(const ddp_work *work) {
    return work->submitted.call.signature.kind == COLLECTIVE_RECEIVE;
}

static ddp_work *work_in(list *node) { return LIST_OWNER(node, ddp_work, transfer.node); }

static void begin_failure(failure *cause, ddp_status status, int32_t rank, const ddp_work *work) {
    failure_begin(cause, status, rank, &work->submitted.call, 0);
}

/* ---- A message that has arrived ---- */

static void append_contents(failure *cause, size_t bytes, uint32_t dtype, const char *label) {
    char shown[LABEL_SHOWN];
    text_copy_printable(shown, sizeof shown, label);
    size_t element = dtype_size((ddp_dtype)dtype);
    failure_append(cause, "%zu %s values", element ? bytes / element : bytes,
                   element ? dtype_name((ddp_dtype)dtype) : "unknown");
    if (*shown) failure_append(cause, " labelled \"%s\"", shown);
}

static size_t bytes_sent(const transfer *arrived) {
    int64_t on_device = arrived->note.device_bytes;
    return on_device < 0 ? arrived->receipt.bytes : (size_t)on_device;
}

static bool find_wrong_carrier(const ddp_work *work, failure *cause) {
    bool is_sent_by_nccl = work->transfer.note.device_bytes >= 0;
    if (is_sent_by_nccl == work->submitted.call.is_withdrawn) return false;
    const team *ranks = &work->comm->team;
    int32_t sender = work->transfer.receipt.rank;
    begin_failure(cause, DDP_ERROR_MISMATCH, sender, work);
    failure_append_rank(cause, ranks, sender);
    failure_append(cause, " sends a message through %s, but ",
                   is_sent_by_nccl ? "NCCL" : "the host");
    failure_append_rank(cause, ranks, ranks->rank);
    failure_append(cause,
                   " expects it through %s. Give both ends memory on a GPU, or neither, and attach "
                   "the GPUs before the first message.",
                   is_sent_by_nccl ? "the host" : "NCCL");
    return true;
}

static bool find_misfit(const ddp_work *work, failure *cause) {
    const collective *call = &work->submitted.call;
    const receipt *got = &work->transfer.receipt;
    const message_note *note = &work->transfer.note;
    if (find_wrong_carrier(work, cause)) return true;
    bool accepts_fewer = work->submitted.message != NULL && !call->is_withdrawn;
    size_t sent = bytes_sent(&work->transfer);
    if (note->dtype == call->signature.dtype && note->label_hash == call->signature.label_hash &&
        (sent == call->bytes || (accepts_fewer && sent < call->bytes))) {
        return false;
    }
    const team *ranks = &work->comm->team;
    begin_failure(cause, DDP_ERROR_MISMATCH, got->rank, work);
    failure_append_rank(cause, ranks, got->rank);
    failure_append(cause, " sends ");
    append_contents(cause, sent, note->dtype, note->label);
    failure_append(cause, " with tag %" PRIu64 ", but ", got->tag);
    failure_append_rank(cause, ranks, ranks->rank);
    failure_append(cause, accepts_fewer ? " expects at most " : " expects ");
    append_contents(cause, call->bytes, call->signature.dtype, call->label);
    failure_append(cause, ". Give both ends the same count, dtype and label.");
    return true;
}

static void report_message(const ddp_work *work) {
    ddp_message *theirs = work->submitted.message;
    const receipt *got = &work->transfer.receipt;
    const ddp_message ours = {.struct_size = theirs->struct_size,
                              .rank = got->rank,
                              .tag = (int32_t)got->tag,
                              .count = bytes_sent(&work->transfer) /
                                       dtype_size(work->submitted.call.signature.dtype)};
    memset(theirs, 0, ours.struct_size);
    memcpy(theirs, &ours, size_min(ours.struct_size, sizeof ours));
}

/* ---- One that cannot ---- */

bool mailbag_find_told_cause(ddp_comm *comm, failure *cause) {
    failure theirs;
    return comm->order.engine->find_failure(comm->order.channel, cause) ||
           (line_find_cause(comm->mail.line, &theirs, sizeof theirs) &&
            failure_adopt(cause, &theirs, &comm->team));
}

/* True if the rank is gone without a word. */
static bool describe_loss(const ddp_work *work, failure *cause) {
    int rank = atomic_load(&work->transfer.batch.failed_for) - 1;
    char how[256];
    bool is_silent = line_explain(work->comm->mail.line, rank, how, sizeof how);
    failure_describe_loss(cause, &work->comm->team, &work->submitted.call, 0, rank, how,
                          !is_silent);
    return is_silent;
}

/* A rank that was killed or cut off ends the others' messages too. What it sent before may still be
 * received, and the rank that misses it first has a moment to say more. */
static bool find_casualty(const ddp_work *work, failure *cause) {
    ddp_comm *comm = work->comm;
    casualty lost = line_find_casualty(comm->mail.line);
    if (lost.fate == FATE_ALIVE || lost.fate == FATE_ENDED) return false;
    if (clock_now() - lost.since < SECONDS_FOR_NEWS_OF_A_LOSS) return false;
    if (!mailbag_find_told_cause(comm, cause))
        failure_describe_casualty(cause, &comm->team, &work->submitted.call, 0, &lost);
    return true;
}

static void describe_late(const ddp_work *work, failure *cause) {
    const submission *asked = &work->submitted;
    begin_failure(cause, DDP_ERROR_TIMEOUT, asked->peer, work);
    if (asked->tag == TAG_OF_ANSWERS) {
        failure_append_rank(cause, &work->comm->team, asked->peer);
        failure_append(cause, " has not come to receive from rank %" PRId32, work->comm->rank);
        return;
    }
    if (asked->peer == DDP_ANY_RANK) {
        failure_append(cause, "no rank has sent ");
    } else {
        failure_append_rank(cause, &work->comm->team, asked->peer);
        failure_append(cause, is_receive(work) ? " has not sent " : " has not received from ");
    }
    failure_append(cause, "rank %" PRId32 " a message", work->comm->rank);
    if (asked->tag != DDP_ANY_TAG) failure_append(cause, " with tag %" PRId32, asked->tag);
}

/* Lets go of the lock for a warning. */
static bool is_overdue(const ddp_work *work, failure *cause) {
    ddp_comm *comm = work->comm;
    double stalled = work->transfer.stalled;
    double timeout = deadline_timeout_of(work);
    bool is_late[LIMIT_RANKS] = {false};
    if (work->submitted.peer != DDP_ANY_RANK) is_late[work->submitted.peer] = true;
    describe_late(work, cause);
    if (stalled < timeout && stalled >= comm->context->settings.late_warning &&
        !comm->mail.has_warned) {
        comm->mail.has_warned = true;
        context_unlock(comm->context);
        lateness_warn(cause, comm, is_late, timeout);
        context_lock(comm->context);
        return false;
    }
    failure_append(cause, " within %g s.", timeout);
    lateness_append_activities(cause, comm, is_late);
    failure_append(cause, " Check the ranks and tags of both ends, or raise LIBDDP_TIMEOUT.");
    return stalled >= timeout;
}

/* True if the communicator has to fail. */
static bool check_deadlines(ddp_comm *comm, double now, double gap, failure *cause) {
    mailbag *self = &comm->mail;
    if (mailbag_find_told_cause(comm, cause)) return true;
    if (self->bereft) {
        describe_loss(self->bereft, cause);
        return now >= self->news_due;
    }
    double warning = self->has_warned ? INFINITY : comm->context->settings.late_warning;
    const ddp_work *most_due = NULL;
    double least_left = LATENESS_NOTICE;
    LIST_EACH(node, &self->pending) {
        ddp_work *work = work_in(node);
        transfer *state = &work->transfer;
        unsigned moves = atomic_load_explicit(&state->batch.moves, memory_order_relaxed);
        state->stalled = moves == state->moves ? state->stalled + gap : 0;
        state->moves = moves;
        if (atomic_load(&state->batch.pending) == 0) continue;
        if (state->stalled > 0 && find_casualty(work, cause)) return true;
        double timeout = deadline_timeout_of(work);
        double left = (warning < timeout ? warning : timeout) - state->stalled;
        if (left >= least_left) continue;
        most_due = work;
        least_left = left;
    }
    return most_due && is_overdue(most_due, cause);
}

/* ---- Driving ---- */

static void complete(ddp_work *work, ddp_status status) {
    list_remove(&work->transfer.node);
    work_complete_locked(work, status, work->comm->failure.message);
}

/* One that has failed stays pending until the whole communicator does. */
static void conclude(ddp_comm *comm, ddp_work *work) {
    mailbag *self = &comm->mail;
    failure cause;
    if (atomic_load(&work->transfer.batch.failed_for)) {
        if (comm->failure.status != DDP_OK || self->bereft) return;
        if (mailbag_find_told_cause(comm, &cause) || !describe_loss(work, &cause) ||
            comm->size <= 2) {
            queue_fail_all_locked(comm, &cause);
        } else {
            self->bereft = work;
            self->news_due = clock_now() + SECONDS_FOR_NEWS_OF_A_LOSS;
        }
    } else if (is_receive(work) && find_misfit(work, &cause)) {
        queue_fail_all_locked(comm, &cause);
    } else {
        if (work->submitted.message) report_message(work);
        comm->counters.operations++;
        self->has_warned = false;
        complete(work, DDP_OK);
    }
}

static batch *poll_for_finished(ddp_comm *comm, int polls, bool *has_moved) {
    batch *finished = line_take_finished(comm->mail.line);
    for (; !finished && !*has_moved && polls > 0; polls--) {
        *has_moved = post_progress(comm->context->office);
        finished = line_take_finished(comm->mail.line);
        runner_relax();
    }
    return finished;
}

static bool take_turn_locked(runner *base, bool may_spin, double now) {
    ddp_comm *comm = LIST_OWNER(base, ddp_comm, mail.runner);
    mailbag *self = &comm->mail;
    bool had_failed = comm->failure.status != DDP_OK;
    double gap = now == 0 ? 0 : deadline_tick(&self->checked_at, now);
    bool has_moved = had_failed;
    context_unlock(comm->context);
    if (had_failed) line_cancel(self->line);
    if (!had_failed && gap > 0) line_inquire(self->line);
    batch *finished = poll_for_finished(comm, may_spin ? POLLS_PER_TURN : 1, &has_moved);
    context_lock(comm->context);

    for (batch *next; finished; finished = next) {
        next = finished->next_finished;
        conclude(comm, LIST_OWNER(finished, ddp_work, transfer.batch));
        has_moved = true;
    }
    failure cause;
    if (had_failed) {
        LIST_EACH(node, &self->pending) complete(work_in(node), comm->failure.status);
    } else if (gap > 0 && !mailbag_is_empty(self) && check_deadlines(comm, now, gap, &cause)) {
        queue_fail_all_locked(comm, &cause);
    }
    if (mailbag_is_empty(self)) {
        self->checked_at = 0;
        runner_rest_locked(comm->context);
    } else {
        runner_requeue_locked(comm->context, base);
    }
    return has_moved || comm->failure.status != DDP_OK;
}

void mailbag_submit_locked(ddp_work *work) {
    mailbag *self = &work->comm->mail;
    const submission *asked = &work->submitted;
    const collective *call = &asked->call;
    transfer *state = &work->transfer;
    if (mailbag_is_empty(self)) runner_wake_locked(work->comm->context, &self->runner);
    *state = (transfer){.batch = {.is_reported = true}};
    list_append(&self->pending, &state->node);
    history_start_locked(work, 0, 0, clock_ticks());
    /* Ranks that keep each other busy are never stalled, so they have to look here. */
    failure cause;
    if (!is_receive(work) && find_casualty(work, &cause)) queue_fail_all_locked(work->comm, &cause);
    size_t bytes = call->is_withdrawn ? 0 : call->bytes;
    if (is_receive(work)) {
        state->receipt = (receipt){.note = &state->note, .note_capacity = sizeof state->note - 1};
        line_receive(self->line, &state->batch, asked->peer,
                     asked->tag == DDP_ANY_TAG ? POST_ANY_TAG : (uint64_t)asked->tag, call->out,
                     bytes, &state->receipt);
        return;
    }
    state->note.device_bytes = call->is_withdrawn ? (int64_t)call->bytes : -1;
    state->note.dtype = call->signature.dtype;
    state->note.label_hash = call->signature.label_hash;
    text_copy(state->note.label, sizeof state->note.label, call->label);
    size_t note_bytes = offsetof(message_note, label) + strlen(state->note.label);
    line_send(self->line, &state->batch, asked->peer, (uint64_t)asked->tag,
              (letter){call->in, bytes, &state->note, note_bytes});
}

ddp_status mailbag_open(ddp_comm *comm) {
    comm->mail.runner.take_turn_locked = take_turn_locked;
    return line_open(comm->context->office, comm_name_part(comm, PART_MAIL, 0), &comm->team,
                     &comm->mail.line);
}

void mailbag_leave_locked(ddp_comm *comm) {
    const failure *cause = comm->failure.status != DDP_OK ? &comm->failure : NULL;
    if (comm->mail.line) line_leave(comm->mail.line, 0, cause, cause ? sizeof *cause : 0, false);
}

void mailbag_close_locked(ddp_comm *comm) {
    mailbag_leave_locked(comm);
    if (comm->mail.line) line_close(comm->mail.line);
    comm->mail.line = NULL;
}
