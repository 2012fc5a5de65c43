/* Who takes part in a set, and who has to wait for whom. */
#include "train/server/session.h"

#include <errno.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/status.h"

void caller_tell_failure(session_table *table, caller *told, ddp_status status, const char *text) {
    parcel *body = parcel_create(&table->pool, strlen(text) + 1);
    if (body) memcpy(body->data, text, strlen(text) + 1);
    const frame head = {.kind = FRAME_FAILURE, .index = status, .bytes = body ? strlen(text) : 0};
    stream_send_parcel(&told->link, head, body);
    parcel_release(&body);
}

static void tell_failure_here(session_table *table, caller *told, ddp_status status) {
    char text[MESSAGE_CAPACITY] = "has failed: ";
    strncat(text, status_message(), sizeof text - strlen(text) - 1);
    caller_tell_failure(table, told, status, text);
}

void session_fail(session *self, ddp_status status) {
    for (int32_t rank = 0; rank < self->worker_count && !self->has_failed; rank++) {
        if (self->workers[rank].by) tell_failure_here(self->table, self->workers[rank].by, status);
    }
    self->has_failed = true;
}

static void tell_all(session *self, frame news) {
    for (int32_t rank = 0; rank < self->worker_count; rank++) {
        if (self->workers[rank].by) stream_send(&self->workers[rank].by->link, news, NULL);
    }
}

/* ---- Opening and ending ---- */

static void destroy(session *self) {
    size_t slices = self->slices && self->contributions ? (size_t)self->plan.slice_count : 0;
    for (size_t i = 0; i < slices; i++) parcel_release(&self->slices[i].sum);
    for (size_t i = 0; i < slices * (size_t)self->plan.source_count; i++)
        parcel_release(&self->contributions[i].values);
    if (slices > 0) parameters_free(self);
    free(self->parameters);
    free(self->slices);
    free(self->contributions);
    free((void *)self->sources);
    free(self->multipliers);
    free(self->workers);
    pool_empty(&self->table->pool);
    free(self);
}

static const slice_plan *slices_of(const set_plan *plan) { return (const slice_plan *)(plan + 1); }

static bool is_sound_plan(const caller *from, const frame *head) {
    if (head->bytes < sizeof(set_plan)) return false;
    const set_plan *plan = (const set_plan *)from->body->data;
    int32_t workers = from->hello.size;
    if (workers > LIMIT_RANKS || from->hello.rank < 0 || from->hello.rank >= workers ||
        plan->source_count > workers || head->index < 0 || head->index >= plan->source_count ||
        plan->tensor_count < 0 || plan->tensor_count > LIMIT_TENSORS || plan->slice_count < 0 ||
        plan->staleness < -1 || (plan->staleness && !plan->holds_parameters) ||
        head->bytes != sizeof *plan + (size_t)plan->slice_count * sizeof(slice_plan)) {
        return false;
    }
    for (const slice_plan *each = slices_of(plan); each < slices_of(plan) + plan->slice_count;
         each++) {
        if (each->tensor < 0 || each->tensor >= plan->tensor_count ||
            !dtype_is_float(each->dtype) || each->bytes == 0 || each->bytes > SLICE_BYTES ||
            each->bytes != slice_count_of(each) * dtype_size(each->dtype)) {
            return false;
        }
    }
    return true;
}

static ddp_status allocate(session *self, const slice_plan *planned) {
    size_t slices = (size_t)self->plan.slice_count;
    size_t sources = (size_t)self->plan.source_count;
    self->slices = calloc(slices + 1, sizeof *self->slices);
    self->contributions = calloc(slices * sources + 1, sizeof *self->contributions);
    self->sources = (const void **)calloc(sources, sizeof *self->sources);
    self->multipliers = calloc(sources, sizeof *self->multipliers);
    self->workers = calloc((size_t)self->worker_count, sizeof *self->workers);
    if (!self->slices || !self->contributions || !self->sources || !self->multipliers ||
        !self->workers) {
        return status_fail_errno(ENOMEM, "Cannot take on a bucket set");
    }
    for (size_t i = 0; i < slices; i++) {
        self->slices[i].plan = planned[i];
        self->slices[i].by_source = self->contributions + i * sources;
    }
    return self->plan.holds_parameters ? parameters_allocate(self) : DDP_OK;
}

static ddp_status open_session(session_table *table, const caller *first, uint64_t plan_hash,
                               session **opened) {
    const set_plan *plan = (const set_plan *)first->body->data;
    session *self = malloc(sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot take on a bucket set");
    *self = (session){.table = table,
                      .id = first->hello.nonce,
                      .plan_hash = plan_hash,
                      .plan = *plan,
                      .worker_count = first->hello.size};
    ddp_status status = allocate(self, slices_of(plan));
    if (status != DDP_OK) {
        destroy(self);
        return status;
    }
    list_append(&table->sessions, &self->node);
    table->open_count++;
    table->served_count++;
    log_write(DDP_LOG_DEBUG, "server: took on %d slices of a set with %d workers.",
              plan->slice_count, self->worker_count);
    *opened = self;
    return DDP_OK;
}

static session *find_session(const session_table *table, uint64_t id) {
    LIST_EACH(node, &table->sessions) {
        if (LIST_OWNER(node, session, node)->id == id) return LIST_OWNER(node, session, node);
    }
    return NULL;
}

static int hear_plan(session_table *table, caller *from, const frame *head) {
    if (head->kind != FRAME_PLAN || !is_sound_plan(from, head)) return -EPROTO;
    uint64_t hash =
        hash_number(hash_block(from->body->data, head->bytes), (uint64_t)from->hello.size);
    session *self = find_session(table, from->hello.nonce);
    ddp_status status = self ? DDP_OK : open_session(table, from, hash, &self);
    if (status != DDP_OK) {
        tell_failure_here(table, from, status);
        return 0;
    }
    if (hash != self->plan_hash || self->workers[from->hello.rank].state != WORKER_AWAITED)
        return -EPROTO;
    self->workers[from->hello.rank] = (attendee){.state = WORKER_WORKING, .by = from};
    self->connected++;
    from->joined = self;
    from->source = head->index;
    caller_tell_done(from);
    return 0;
}

/* ---- Waiting for other workers ---- */

/* Of those that are still taking steps, or -1. */
static int32_t find_slowest(const session *self) {
    int32_t slowest = -1;
    for (int32_t rank = 0; rank < self->worker_count; rank++) {
        const attendee *each = &self->workers[rank];
        if (each->state > WORKER_HELD) continue;
        if (slowest < 0 || each->steps < self->workers[slowest].steps) slowest = rank;
    }
    return slowest;
}

static bool is_too_far_ahead(const session *self, const attendee *asking, int32_t slowest) {
    return self->plan.staleness > 0 &&
           asking->steps - self->workers[slowest].steps > (uint64_t)self->plan.staleness;
}

static void release_who_may_go_on(session *self) {
    int32_t slowest = find_slowest(self);
    for (attendee *each = self->workers; each < self->workers + self->worker_count; each++) {
        bool ends_meeting = each->state == WORKER_MEETING && slowest < 0;
        bool ends_hold = each->state == WORKER_HELD && !is_too_far_ahead(self, each, slowest);
        if (ends_hold || (ends_meeting && each->wants_parameters)) parameters_send(self, each->by);
        if (ends_hold || ends_meeting) {
            each->state = WORKER_WORKING;
            caller_tell_done(each->by);
        }
        if (ends_meeting) each->steps = 0;
    }
}

void session_part_with(caller *leaving) {
    session *self = leaving->joined;
    if (!self) return;
    attendee *own = &self->workers[leaving->hello.rank];
    const frame news = {.kind = FRAME_DEPARTURE,
                        .flags = own->state == WORKER_LEAVING ? 0 : FLAG_LOST,
                        .index = leaving->hello.rank};
    *own = (attendee){.state = WORKER_GONE};
    if (--self->connected > 0) {
        tell_all(self, news);
        if (!self->has_failed) release_who_may_go_on(self);
        return;
    }
    list_remove(&self->node);
    session_table *table = self->table;
    destroy(self);
    table->open_count--;
}

static int hear_update(session *self, attendee *own, const frame *head) {
    if (self->plan.staleness) own->steps = head->number;
    bool is_held = is_too_far_ahead(self, own, find_slowest(self));
    int error = parameters_update(self, own->by, head, !is_held);
    if (error || self->has_failed) return error;
    if (is_held) own->state = WORKER_HELD;
    if (!is_held) caller_tell_done(own->by);
    return 0;
}

static void answer_ping(const session *self, const attendee *own) {
    frame pong = {.kind = FRAME_PONG, .index = -1, .number = self->progress, .slice = -1};
    if (own->state == WORKER_WORKING) {
        summation_find_awaited(self, own->by, &pong);
    } else {
        pong.index = find_slowest(self);
    }
    stream_send(&own->by->link, pong, NULL);
}

/* For the frames that may let other workers go on. */
static int hear_progress(session *self, attendee *own, const frame *head) {
    if (!self->plan.holds_parameters || own->state != WORKER_WORKING) return -EPROTO;
    int error = 0;
    if (head->kind == FRAME_STEP) {
        own->steps = head->number;
    } else if (head->kind == FRAME_MEET) {
        own->state = WORKER_MEETING;
        own->wants_parameters = head->flags & FLAG_PARAMETER;
    } else {
        error = hear_update(self, own, head);
    }
    self->progress++;
    if (!self->has_failed) release_who_may_go_on(self);
    return error;
}

int session_hear(session_table *table, caller *from, const frame *head) {
    session *self = from->joined;
    if (!self) return hear_plan(table, from, head);
    attendee *own = &self->workers[from->hello.rank];
    if (self->has_failed) return 0;
    switch (head->kind) {
    case FRAME_PUSH:
        return summation_hear_push(self, from, head);
    case FRAME_STEP:
    case FRAME_UPDATE:
    case FRAME_MEET:
        return hear_progress(self, own, head);
    case FRAME_LOAD:
        return parameters_hear_load(self, from, head);
    case FRAME_GATHER:
        return parameters_hear_gather(self, from, head);
    case FRAME_PING:
        answer_ping(self, own);
        return 0;
    case FRAME_STOP:
        tell_all(self, (frame){.kind = FRAME_STOP, .index = from->hello.rank});
        return 0;
    case FRAME_GOODBYE:
        own->state = WORKER_LEAVING;
        return -EPIPE;
    default:
        return -EPROTO;
    }
}
