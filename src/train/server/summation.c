/* Sums what the sources push. In synchronous training that is all of them, in their order, however
 * they arrive. Otherwise each source's gradient stays apart. */
#include <errno.h>

#include "train/server/session.h"

/* Leaves the sum in place of the first term that is not zero, and returns that term, or NULL. */
static contribution *add_up(session *self, const slice_plan *planned, contribution *terms,
                            int32_t count, reduce_stats *stats) {
    contribution *first = NULL;
    int used = 0;
    for (contribution *each = terms; each < terms + count; each++) {
        if (!each->values) continue;
        if (!first) first = each;
        self->sources[used] = each->values->data;
        self->multipliers[used++] = each->multiplier;
    }
    if (!first) return NULL;
    void *const target = first->values->data;
    kernels_reduce(self->table->kernels, &(reduce_task){.dtype = planned->dtype,
                                                        .op = DDP_SUM,
                                                        .count = slice_count_of(planned),
                                                        .source_count = used,
                                                        .target_count = 1,
                                                        .sources = self->sources,
                                                        .targets = &target,
                                                        .multipliers = self->multipliers,
                                                        .stats = stats});
    return first;
}

static void answer(session *self, held_slice *whole, contribution *terms, int32_t count) {
    reduce_stats stats = {0};
    contribution *sum = add_up(self, &whole->plan, terms, count, &stats);
    parcel *body = sum && !self->plan.holds_parameters ? sum->values : NULL;
    const frame head = {.kind = FRAME_SUM,
                        .flags = stats.not_finite ? FLAG_NOT_FINITE : 0,
                        .index = (int32_t)(whole - self->slices),
                        .bytes = body ? whole->plan.bytes : 0,
                        .sum_of_squares = stats.sum_of_squares,
                        .max_abs = stats.max_abs};
    for (contribution *each = terms; each < terms + count; each++) {
        caller *pusher = self->workers[each->rank].by;
        if (pusher) stream_send_parcel(&pusher->link, head, body);
        each->has_arrived = false;
    }
    if (self->plan.staleness) return;
    if (self->plan.holds_parameters) {
        parcel_release(&whole->sum);
        whole->sum = sum ? sum->values : NULL;
        if (sum) sum->values = NULL;
    }
    for (contribution *each = terms; each < terms + count; each++) parcel_release(&each->values);
    whole->arrived = 0;
}

int summation_hear_push(session *self, caller *from, const frame *head) {
    held_slice *whole = session_find_slice(self, head->index);
    if (!whole || (head->bytes && head->bytes != whole->plan.bytes)) return -EPROTO;
    contribution *term = &whole->by_source[from->source];
    if (term->has_arrived) return -EPROTO;
    parcel_release(&term->values);
    *term = (contribution){from->body, head->multiplier, from->hello.rank, true};
    from->body = NULL;
    if (self->plan.staleness) {
        answer(self, whole, term, 1);
    } else if (++whole->arrived == self->plan.source_count) {
        answer(self, whole, whole->by_source, self->plan.source_count);
    }
    return 0;
}

void summation_find_awaited(const session *self, const caller *asking, frame *pong) {
    for (int32_t i = 0; i < self->plan.slice_count; i++) {
        const contribution *terms = self->slices[i].by_source;
        if (!terms[asking->source].has_arrived) continue;
        pong->slice = i;
        for (pong->index = 0; terms[pong->index].has_arrived;) pong->index++;
        return;
    }
}
