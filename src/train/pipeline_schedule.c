/* The order of a stage's passes, and of the messages around them. */
#include <stdbool.h>

#include "train/pipeline.h"

typedef struct pass {
    bool is_forward;
    int32_t micro_batch;
} pass;

static int64_t count_passes(const pipeline_stage *self) {
    return (int64_t)self->micro_batches * (self->schedule == DDP_SCHEDULE_FORWARD ? 1 : 2);
}

/* Some forward passes, then one of each kind in turn, then the backward passes that are left. */
static pass pass_at(const pipeline_stage *self, int64_t place) {
    const int64_t all = self->micro_batches;
    const int64_t later_stages = self->stages - 1 - self->stage;
    const int64_t warm_up =
        self->schedule == DDP_SCHEDULE_1F1B && later_stages < all ? later_stages : all;
    if (place < warm_up) return (pass){true, (int32_t)place};
    if (place >= 2 * all - warm_up) return (pass){false, (int32_t)(place - all)};
    const int64_t turn = (place - warm_up) / 2;
    const bool is_forward = (place - warm_up) % 2 == 0;
    return (pass){is_forward, (int32_t)(is_forward ? warm_up + turn : turn)};
}

static bool has_neighbour(const pipeline_stage *self, bool after) {
    return after ? self->stage < self->stages - 1 : self->stage > 0;
}

static void list_receive(const pipeline_stage *self, pass needing, pipeline_action_fn take,
                         void *user) {
    if (!has_neighbour(self, !needing.is_forward)) return;
    take(user, needing.is_forward ? DDP_ACTION_RECV_ACTIVATION : DDP_ACTION_RECV_GRADIENT,
         needing.micro_batch);
}

size_t pipeline_count_actions(const pipeline_stage *self) {
    const size_t neighbours = (size_t)has_neighbour(self, true) + has_neighbour(self, false);
    return (size_t)count_passes(self) * (1 + neighbours);
}

void pipeline_list_actions(const pipeline_stage *self, pipeline_action_fn take, void *user) {
    const int64_t passes = count_passes(self);
    bool is_received = false;
    for (int64_t place = 0; place < passes; place++) {
        const pass now = pass_at(self, place);
        if (!is_received) list_receive(self, now, take, user);
        if (place + 1 < passes) {
            /* The next stage receives this forward pass's result before it sends its gradient, so
             * that gradient's receive has to stay behind our send. */
            const pass next = pass_at(self, place + 1);
            is_received = next.is_forward || !now.is_forward;
            if (is_received) list_receive(self, next, take, user);
        }
        take(user, now.is_forward ? DDP_ACTION_FORWARD : DDP_ACTION_BACKWARD, now.micro_batch);
        if (has_neighbour(self, now.is_forward)) {
            take(user, now.is_forward ? DDP_ACTION_SEND_ACTIVATION : DDP_ACTION_SEND_GRADIENT,
                 now.micro_batch);
        }
    }
}
