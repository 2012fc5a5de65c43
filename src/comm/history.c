#include "comm/history.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/text.h"

enum { RECORDS_LOGGED = 6, RECORDS_SEARCHED = 64 };

struct record {
    uint64_t started, ended; /* ticks */
    uint64_t number;
    uint32_t communicator, bucket_set;
    signature signature;
    ddp_status status;
    int32_t peer, tag;
    char label[LABEL_SHOWN];
};

ddp_status history_init(history *self, size_t capacity) {
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    *self = (history){.records = calloc(capacity, sizeof *self->records),
                      .capacity = capacity,
                      .first_tick = clock_ticks(),
                      .first_second = clock_now(),
                      .first_date = (double)wall.tv_sec + (double)wall.tv_nsec * 1e-9};
    if (self->records) return DDP_OK;
    return status_fail_errno(ENOMEM, "Cannot keep %zu operations, as LIBDDP_HISTORY asks",
                             capacity);
}

void history_free(history *self) { free(self->records); }

void history_calibrate_locked(history *self) {
    uint64_t ticks = clock_ticks() - self->first_tick;
    if (ticks > 0) self->tick_seconds = (clock_now() - self->first_second) / (double)ticks;
}

/* The counters of two CPUs may differ a little. */
static uint64_t ticks_between(uint64_t earlier, uint64_t later) {
    return later > earlier ? later - earlier : 0;
}

static void account(stopwatch *times, uint64_t now) {
    if (times->running > 0) {
        *(times->waiters > 0 ? &times->waited : &times->overlapped) +=
            ticks_between(times->changed_at, now);
    }
    if (now > times->changed_at) times->changed_at = now;
}

void history_start_locked(ddp_work *work, uint64_t number, uint64_t bucket_set, uint64_t started) {
    ddp_comm *comm = work->comm;
    history *self = &comm->context->history;
    const submission *asked = &work->submitted;
    record *entry = &self->records[self->next];
    work->record = entry;
    work->record_count = ++self->count;
    if (++self->next == self->capacity) self->next = 0;

    entry->started = started;
    entry->number = number;
    entry->communicator = comm->serial;
    entry->bucket_set = (uint32_t)bucket_set;
    entry->signature = asked->call.signature;
    entry->status = DDP_PENDING;
    entry->peer = number ? -1 : asked->peer;
    entry->tag = number ? -1 : asked->tag;
    entry->label[0] = '\0';
    if (asked->call.label[0]) text_copy(entry->label, sizeof entry->label, asked->call.label);
    account(&comm->times, entry->started);
    comm->times.running++;
}

void history_end_locked(ddp_work *work, ddp_status status, uint64_t now) {
    ddp_comm *comm = work->comm;
    const history *self = &comm->context->history;
    account(&comm->times, now);
    comm->times.running--;
    if (self->count - work->record_count < self->capacity) {
        work->record->ended = now;
        work->record->status = status;
    }
    work->record = NULL;
}

/* A blocking call on an idle communicator reads no clock here. */
void history_count_waiter_locked(ddp_comm *comm, int change) {
    if (comm->times.running > 0) account(&comm->times, clock_ticks());
    comm->times.waiters += change;
}

void history_read_times_locked(ddp_comm *comm, ddp_counters *counters) {
    history *self = &comm->context->history;
    history_calibrate_locked(self);
    account(&comm->times, clock_ticks());
    counters->seconds_waiting = history_seconds_waited_locked(comm);
    counters->seconds_overlapped = (double)comm->times.overlapped * self->tick_seconds;
}

size_t history_count_locked(const history *self) { return size_min(self->count, self->capacity); }

static const record *record_of_age(const history *self, size_t age) {
    return &self->records[(self->next + self->capacity - 1 - age) % self->capacity];
}

ddp_operation history_get_locked(const history *self, size_t age) {
    const record *entry = record_of_age(self, age);
    const signature *agreed = &entry->signature;
    const collective_shape *shape = &collective_shapes[agreed->kind];
    uint64_t ended = entry->status == DDP_PENDING ? clock_ticks() : entry->ended;
    ddp_operation out = {
        .struct_size = sizeof out,
        .name = signature_name(agreed),
        .number = entry->number,
        .count = agreed->count,
        .start = self->first_date +
                 (double)ticks_between(self->first_tick, entry->started) * self->tick_seconds,
        .seconds = (double)ticks_between(entry->started, ended) * self->tick_seconds,
        .status = entry->status,
        .dtype = agreed->dtype,
        .op = agreed->op,
        .peer = shape->root_sends || shape->root_receives ? agreed->root : entry->peer,
        .tag = entry->tag,
        .communicator = (int32_t)entry->communicator,
        .bucket_set = entry->bucket_set};
    text_copy_printable(out.label, sizeof out.label, entry->label);
    return out;
}

static void append_name(char *text, size_t capacity, const record *entry) {
    const signature *agreed = &entry->signature;
    char label[LABEL_SHOWN];
    text_copy_printable(label, sizeof label, entry->label);
    if (agreed->flags & SIGNATURE_INTERNAL) {
        text_append(text, capacity, "the %s", label);
    } else if (entry->number) {
        text_append(text, capacity, "%s #%" PRIu64, signature_name(agreed), entry->number);
    } else if (entry->peer == DDP_ANY_RANK) {
        text_append(text, capacity, "recv from any rank");
    } else {
        text_append(text, capacity, "%s rank %" PRId32,
                    agreed->kind == COLLECTIVE_SEND ? "send to" : "recv from", entry->peer);
    }
    if (*label && !(agreed->flags & SIGNATURE_INTERNAL))
        text_append(text, capacity, " \"%s\"", label);
    if (entry->communicator)
        text_append(text, capacity, " on derived communicator %" PRIu32, entry->communicator);
}

void history_describe_activity_locked(const history *self, char activity[POST_ACTIVITY_BYTES]) {
    text_copy(activity, POST_ACTIVITY_BYTES, POST_NO_ACTIVITY);
    if (self->count == 0) return;
    const record *shown = record_of_age(self, 0);
    size_t searched = size_min(history_count_locked(self), RECORDS_SEARCHED);
    for (size_t age = 1; age < searched && shown->status != DDP_PENDING; age++) {
        if (record_of_age(self, age)->status == DDP_PENDING) shown = record_of_age(self, age);
    }
    const char *state = shown->status == DDP_OK ? "last finished " : "failed in ";
    text_copy(activity, POST_ACTIVITY_BYTES, shown->status == DDP_PENDING ? "in " : state);
    append_name(activity, POST_ACTIVITY_BYTES, shown);
}

void history_describe_recent_locked(const history *self, char *text, size_t capacity) {
    uint64_t now = clock_ticks();
    for (size_t age = 0; age < size_min(history_count_locked(self), RECORDS_LOGGED); age++) {
        const record *entry = record_of_age(self, age);
        const char *dtype = dtype_name(entry->signature.dtype);
        text_append(text, capacity, "\n  ");
        append_name(text, capacity, entry);
        if (dtype) text_append(text, capacity, ", %" PRIu64 " %s", entry->signature.count, dtype);
        text_append(text, capacity, ", started %.3f s ago",
                    (double)ticks_between(entry->started, now) * self->tick_seconds);
        if (entry->status != DDP_OK) text_append(text, capacity, ", not completed");
    }
}
