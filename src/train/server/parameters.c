/* A parameter server's share of the parameters, and of the optimizer's state. */
#include <errno.h>
#include <stdlib.h>

#include "base/limits.h"
#include "base/machine.h"
#include "base/status.h"
#include "train/server/session.h"

static size_t room_of(const held_slice *whole) {
    return size_round_up(whole->plan.bytes, CACHE_LINE);
}

ddp_status parameters_allocate(session *self) {
    size_t bytes = 0;
    for (int32_t i = 0; i < self->plan.slice_count; i++) bytes += room_of(&self->slices[i]);
    size_t gradients = self->plan.staleness ? (size_t)self->plan.source_count : 1;
    size_t needed = bytes * (1 + gradients);
    /* An allocation is granted beyond what there is, and filling it would get the server killed. */
    if (needed < 64 * MIB || needed <= machine_memory_available())
        self->parameters = calloc(bytes + 1, 1);
    if (!self->parameters) {
        return status_fail(DDP_ERROR_RESOURCE,
                           "It has no room for %zu bytes of parameters and gradients. Use more "
                           "servers, or give it more memory.",
                           needed);
    }
    char *next = self->parameters;
    for (held_slice *each = self->slices; each < self->slices + self->plan.slice_count; each++) {
        each->piece = (optimizer_piece){
            .dtype = each->plan.dtype, .count = slice_count_of(&each->plan), .parameter = next};
        next += room_of(each);
    }
    return DDP_OK;
}

void parameters_free(session *self) {
    for (int32_t i = 0; i < self->plan.slice_count; i++) {
        self->table->state_bytes -= piece_state_bytes(&self->slices[i].piece);
        piece_free(&self->slices[i].piece);
    }
}

static parcel *create_parcel(session *self, size_t bytes) {
    parcel *made = parcel_create(&self->table->pool, bytes);
    if (!made) session_fail(self, status_fail_errno(ENOMEM, "Cannot answer a worker"));
    return made;
}

/* In synchronous training nothing changes a parameter until every worker has it. Otherwise another
 * worker's update could, in the middle of a value. */
static void send_parameter(session *self, const held_slice *whole, caller *to) {
    const frame head = {.kind = FRAME_PARAMETER,
                        .index = (int32_t)(whole - self->slices),
                        .bytes = whole->plan.bytes};
    if (!self->plan.staleness) {
        stream_send(&to->link, head, whole->piece.parameter);
        return;
    }
    parcel *copy = create_parcel(self, head.bytes);
    if (!copy) return;
    memcpy(copy->data, whole->piece.parameter, head.bytes);
    stream_send_parcel(&to->link, head, copy);
    parcel_release(&copy);
}

void parameters_send(session *self, caller *to) {
    for (int32_t i = 0; i < self->plan.slice_count; i++) send_parameter(self, &self->slices[i], to);
}

/* ---- Updates ---- */

typedef struct update_view {
    const update_order *order;
    const ddp_optimizer *groups;
    const int32_t *group_of;
} update_view;

static bool read_update(const session *self, const parcel *body, size_t bytes, update_view *view) {
    if (bytes < sizeof(update_order)) return false;
    view->order = (const update_order *)body->data;
    uint64_t groups = view->order->group_count;
    if (groups > LIMIT_TENSORS || bytes != sizeof(update_order) + groups * sizeof(ddp_optimizer) +
                                               (size_t)self->plan.tensor_count * sizeof(int32_t)) {
        return false;
    }
    view->groups = (const ddp_optimizer *)(view->order + 1);
    view->group_of = (const int32_t *)(view->groups + groups);
    for (uint64_t i = 0; i < groups; i++) {
        if (view->groups[i].kind < DDP_SGD || view->groups[i].kind > DDP_ADAMW) return false;
    }
    for (int32_t i = 0; i < self->plan.tensor_count; i++) {
        if (view->group_of[i] < -1 || view->group_of[i] >= (int64_t)groups) return false;
    }
    return true;
}

static void apply(session *self, held_slice *whole, parcel **pushed, const ddp_optimizer *group,
                  const update_order *order) {
    /* What was pushed with a multiplier of 0 is zero, but still decays and has momentum. */
    if (!*pushed) {
        *pushed = create_parcel(self, whole->plan.bytes);
        if (!*pushed) return;
        memset((*pushed)->data, 0, whole->plan.bytes);
    }
    size_t before = piece_state_bytes(&whole->piece);
    ddp_status status = piece_reserve(&whole->piece, group);
    self->table->state_bytes += piece_state_bytes(&whole->piece) - before;
    if (status != DDP_OK) {
        session_fail(self, status);
        return;
    }
    whole->piece.gradient = (*pushed)->data;
    piece_update(&whole->piece, self->table->kernels, group,
                 whole->plan.dtype == DDP_FLOAT16 ? order->half_treatment : order->treatment);
    parcel_release(pushed);
}

int parameters_update(session *self, caller *from, const frame *head, bool answers) {
    update_view view;
    if (!read_update(self, from->body, head->bytes, &view)) return -EPROTO;
    bool is_own = self->plan.staleness != 0;
    bool applies = is_own || head->number != self->updated_step;
    self->updated_step = head->number;
    size_t unflushed = 0;
    for (int32_t i = 0; i < self->plan.slice_count && !self->has_failed; i++) {
        held_slice *whole = &self->slices[i];
        int32_t group = view.group_of[whole->plan.tensor];
        parcel **pushed = is_own ? &whole->by_source[from->source].values : &whole->sum;
        if (applies && group >= 0) apply(self, whole, pushed, &view.groups[group], view.order);
        if (!answers || (group < 0 && !is_own)) continue;
        send_parameter(self, whole, from);
        /* So the first slices travel while the later ones are updated. */
        unflushed += whole->plan.bytes;
        if (applies && unflushed >= 8 * SLICE_BYTES) {
            stream_flush(&from->link);
            unflushed = 0;
        }
    }
    return 0;
}

/* ---- State ---- */

static void load(session *self, held_slice *whole, const frame *head, char *body) {
    const slice_plan *planned = &whole->plan;
    const ddp_optimizer_state state = {
        .updates = head->updates,
        .master = slice_find_array(planned, head->flags, body, 1 << PIECE_MASTER),
        .first_moment = slice_find_array(planned, head->flags, body, 1 << PIECE_FIRST_MOMENT),
        .second_moment = slice_find_array(planned, head->flags, body, 1 << PIECE_SECOND_MOMENT)};
    const char *parameter = slice_find_array(planned, head->flags, body, FLAG_PARAMETER);
    if (parameter) memcpy(whole->piece.parameter, parameter, planned->bytes);
    size_t before = piece_state_bytes(&whole->piece);
    ddp_status status = piece_reserve_state(&whole->piece, &state);
    if (status == DDP_OK) piece_load(&whole->piece, self->table->kernels, &state);
    self->table->state_bytes += piece_state_bytes(&whole->piece) - before;
    whole->loads = head->number;
    if (status != DDP_OK) session_fail(self, status);
}

int parameters_hear_load(session *self, caller *from, const frame *head) {
    held_slice *whole = session_find_slice(self, head->index);
    if (!whole || !self->plan.holds_parameters || head->bytes == 0 ||
        head->bytes != slice_body_bytes(&whole->plan, head->flags) || head->updates < 0 ||
        head->updates > INT64_MAX / 2) {
        return -EPROTO;
    }
    /* A worker that comes late must not undo what the others have trained since. */
    bool is_untrained = whole->loads == FIRST_LOAD && whole->piece.updates == 0;
    if (head->number > whole->loads || is_untrained) load(self, whole, head, from->body->data);
    caller_tell_done(from);
    return 0;
}

int parameters_hear_gather(session *self, caller *from, const frame *head) {
    held_slice *whole = session_find_slice(self, head->index);
    if (!whole || !self->plan.holds_parameters || (head->flags & ~FLAGS_OF_STATE)) return -EPROTO;
    const frame answer = {.kind = FRAME_STATE,
                          .flags = head->flags,
                          .index = head->index,
                          .bytes = slice_body_bytes(&whole->plan, head->flags),
                          .updates = whole->piece.updates};
    parcel *body = create_parcel(self, answer.bytes);
    if (!body) return 0;
    for (piece_array which = 0; which < PIECE_ARRAYS; which++) {
        char *place = slice_find_array(&whole->plan, head->flags, body->data, 1U << which);
        if (place) piece_read(&whole->piece, self->table->kernels, which, place);
    }
    stream_send_parcel(&from->link, answer, body);
    parcel_release(&body);
    return 0;
}
