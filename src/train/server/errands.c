/* What a worker asks of a parameter server beyond its sums. */
#include <errno.h>
#include <inttypes.h>

#include "comm/comm.h"
#include "comm/queue.h"
#include "comm/work.h"
#include "train/server/strategies.h"
#include "train/server/worker.h"
#include "train/update.h"

static const signature no_data = {.kind = COLLECTIVE_BARRIER};

static void end_transfers(ddp_work *work) {
    worker *self = worker_of(work->owner);
    pthread_mutex_lock(&self->lock);
    self->takes_parameters = false;
    self->takes_state = false;
    pthread_mutex_unlock(&self->lock);
}

/* As a part of the step or of its update. */
static void submit_locked(worker *self, errand *next, const char *what, void (*send)(worker *),
                          void (*on_success)(ddp_work *)) {
    step_prepare_locked(self->set, &next->work, what, no_data, NULL, NULL);
    next->send = send;
    next->work.on_success = on_success;
    queue_submit_locked(&self->queue, &next->work);
}

static ddp_status run_blocking(worker *self, const collective *purpose, void (*send)(worker *),
                               const char *function) {
    ddp_comm *comm = self->set->comm;
    errand own = {.send = send};
    work_init(&own.work, comm);
    own.work.owner = self->set;
    own.work.on_success = end_transfers;
    own.work.submitted.call = *purpose;
    context_lock(comm->context);
    ddp_status status = comm_check_locked(comm, function);
    if (status == DDP_OK) {
        queue_submit_locked(&self->queue, &own.work);
        status = work_block_locked(&own.work, function);
    }
    context_unlock(comm->context);
    return status;
}

static uint64_t steps_since_meeting(const worker *self) {
    return self->set->step.number - self->settled_step;
}

/* A rank that goes on from here may destroy its set, and with it a server that it runs. */
static void send_parting(worker *self) {
    for (server_link *each = self->links; each < self->links + self->link_count; each++) {
        if (each->is_shared || buckets_are_asynchronous(self->set))
            link_request(each, (frame){.kind = FRAME_MEET}, NULL);
    }
}

static void send_first_parameter(worker *self, const slice *whole) {
    const frame head = {.kind = FRAME_LOAD,
                        .flags = FLAG_PARAMETER,
                        .index = whole->slot,
                        .bytes = whole->plan.bytes,
                        .number = FIRST_LOAD};
    link_request(&self->links[whole->server], head, self->set->parameters + whole->offset);
}

/* The caller writes them after commit, so the servers get them when they first need them. */
static void send_first_parameters(worker *self) {
    for (int32_t i = 0; !self->has_sent_parameters && i < self->parts.count; i++) {
        const slice *each = &self->parts.slices[i];
        if (!self->loads[each->plan.tensor]) send_first_parameter(self, each);
    }
    self->has_sent_parameters = true;
}

/* ---- The end of an asynchronous step ---- */

static void send_step(worker *self) {
    const frame head = {.kind = FRAME_STEP, .number = steps_since_meeting(self) - 1};
    for (int32_t i = 0; i < self->link_count; i++) stream_send(&self->links[i].link, head, NULL);
}

static void conclude_alone(ddp_work *work) {
    ddp_buckets *set = work->owner;
    worker *self = worker_of(set);
    step *running = &set->step;
    arithmetic_summarise(work);
    for (int32_t rank = 0; rank < set->comm->size; rank++) {
        running->all_summaries[rank] =
            (step_summary){.first_not_finite = -1, .first_not_finite_result = -1};
    }
    running->all_summaries[set->comm->rank] = running->summary;
    if (!running->has_cancelled) {
        pthread_mutex_lock(&self->lock);
        if (running->summary.requests_stop) {
            stream_send(&self->links->link, (frame){.kind = FRAME_STOP}, NULL);
            courier_wake(self);
        }
        if (self->stop_rank >= 0) running->all_summaries[self->stop_rank].requests_stop = true;
        self->stop_rank = -1;
        pthread_mutex_unlock(&self->lock);
    }
    arithmetic_conclude(work);
}

void errands_conclude_alone_locked(ddp_buckets *set) {
    worker *self = worker_of(set);
    submit_locked(self, self->errands, "end", send_step, conclude_alone);
}

/* ---- Updates ---- */

static size_t order_bytes(const ddp_buckets *set) {
    return sizeof(update_order) + set->update.group_count * sizeof(ddp_optimizer) +
           (size_t)set->tensor_count * sizeof(int32_t);
}

ddp_status errands_prepare_update(ddp_buckets *set) {
    worker *self = worker_of(set);
    size_t groups = set->update.group_count;
    if (groups == 0 && set->tensor_count > 0) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "ddp_buckets_update: the optimizer runs on the servers, so it has to be "
                           "a built-in one. Give at least one group.");
    }
    pthread_mutex_lock(&self->lock);
    parcel_release(&self->order);
    if (order_bytes(set) <= LONGEST_BODY)
        self->order = parcel_create(&self->pool, order_bytes(set));
    pthread_mutex_unlock(&self->lock);
    if (!self->order) return status_fail_errno(ENOMEM, "Cannot send the optimizer's settings");
    update_order *order = (update_order *)self->order->data;
    float_mode callers = float_mode_set_default();
    *order = (update_order){update_treatment_of(set, DDP_FLOAT32),
                            update_treatment_of(set, DDP_FLOAT16), groups};
    float_mode_restore(callers);
    ddp_optimizer *settings_of_groups = (ddp_optimizer *)(order + 1);
    int32_t *group_of = (int32_t *)(settings_of_groups + groups);
    for (size_t i = 0; i < groups; i++) settings_of_groups[i] = set->update.groups[i];
    for (int32_t i = 0; i < set->tensor_count; i++) group_of[i] = set->tensors[i].group;
    return DDP_OK;
}

static void send_update(worker *self) {
    const frame head = {
        .kind = FRAME_UPDATE, .bytes = order_bytes(self->set), .number = steps_since_meeting(self)};
    send_first_parameters(self);
    self->takes_parameters = true;
    for (int32_t i = 0; i < self->link_count; i++)
        link_request_with_parcel(&self->links[i], head, self->order);
}

static void follow_agreement(ddp_work *agreement, ddp_status status) {
    (void)status; /* a failure has poisoned the communicator, which fails the rest too */
    worker *self = worker_of(agreement->owner);
    submit_locked(self, &self->errands[0], "update", send_update, end_transfers);
    if (self->has_shared_servers)
        submit_locked(self, &self->errands[1], "update", send_parting, NULL);
    step_end_part_locked(self->set);
}

void errands_launch_update_locked(ddp_buckets *set) {
    worker *self = worker_of(set);
    if (buckets_are_asynchronous(set)) {
        submit_locked(self, self->errands, "update", send_update, end_transfers);
        return;
    }
    ddp_work *agreement = update_prepare_agreement_locked(set);
    agreement->on_end_locked = follow_agreement;
    queue_submit_locked(&set->comm->order, agreement);
}

/* ---- Settling ---- */

static void send_settlement(worker *self) {
    send_first_parameters(self);
    self->takes_parameters = true;
    for (int32_t i = 0; i < self->link_count; i++)
        link_request(&self->links[i], (frame){.kind = FRAME_MEET, .flags = FLAG_PARAMETER}, NULL);
}

ddp_status workers_settle(ddp_buckets *set) {
    static const char function[] = "ddp_buckets_settle";
    worker *self = worker_of(set);
    collective purpose = {.signature = no_data};
    collective_set_purpose(&purpose, "settling of bucket set %" PRIu64, set->id);
    ddp_status status = step_require(set, NEEDS_NO_STEP, function);
    if (status == DDP_OK) status = run_blocking(self, &purpose, send_settlement, function);
    if (status != DDP_OK) return status;
    self->settled_step = set->step.number;
    return run_blocking(self, &purpose, send_parting, function);
}

/* ---- The optimizer's state ---- */

static uint16_t flags_of(const ddp_optimizer_state *state) {
    unsigned flags = 0;
    for (piece_array which = 0; which < PIECE_ARRAYS; which++)
        flags |= (state_array(state, which) != NULL) << which;
    return (uint16_t)flags;
}

static const slice *next_slice_of_tensor(const worker *self, const slice *last) {
    const int32_t *first = &self->parts.first_of_bucket[self->set->tensors[self->tensor].bucket];
    for (const slice *next = last ? last + 1 : self->parts.slices + first[0];
         next < self->parts.slices + first[1]; next++) {
        if (next->plan.tensor == self->tensor) return next;
    }
    return NULL;
}

static void send_gather(worker *self) {
    self->takes_state = true;
    self->state.updates = 0;
    bool is_new = !self->has_sent_parameters && !self->loads[self->tensor];
    for (const slice *each = NULL; (each = next_slice_of_tensor(self, each));) {
        if (is_new) send_first_parameter(self, each);
        const frame head = {
            .kind = FRAME_GATHER, .flags = flags_of(&self->state), .index = each->slot};
        link_request(&self->links[each->server], head, NULL);
    }
}

static void send_load(worker *self) {
    const ddp_optimizer_state *state = &self->state;
    uint16_t flags = flags_of(state) | (state->master ? 0 : FLAG_PARAMETER);
    uint64_t number = FIRST_LOAD + ++self->loads[self->tensor];
    for (const slice *each = NULL; (each = next_slice_of_tensor(self, each));) {
        const slice_plan *planned = &each->plan;
        server_link *to = &self->links[each->server];
        const frame head = {.kind = FRAME_LOAD,
                            .flags = flags,
                            .index = each->slot,
                            .bytes = slice_body_bytes(planned, flags),
                            .number = number,
                            .updates = state->updates};
        parcel *body = parcel_create(&self->pool, head.bytes);
        if (!body) to->link.error = -ENOMEM;
        for (piece_array which = 0; body && which < PIECE_ARRAYS; which++) {
            const char *given = state_array(state, which);
            if (!given) continue;
            memcpy(slice_find_array(planned, flags, body->data, 1U << which),
                   given + slice_state_offset(each, self->set), slice_array_bytes(planned));
        }
        if (body && !state->master) {
            memcpy(slice_find_array(planned, flags, body->data, FLAG_PARAMETER),
                   self->set->parameters + each->offset, planned->bytes);
        }
        link_request_with_parcel(to, head, body);
        parcel_release(&body);
    }
}

/* The purpose is part of the barrier's signature, so ranks that mean different things are told. */
static ddp_status move_state(worker *self, const collective *purpose, void (*send)(worker *),
                             const char *function) {
    if (buckets_are_asynchronous(self->set)) return run_blocking(self, purpose, send, function);
    ddp_status status = comm_run(self->set->comm, &(submission){.call = *purpose}, function, NULL);
    if (status == DDP_OK) status = run_blocking(self, purpose, send, function);
    if (status != DDP_OK || !self->has_shared_servers) return status;
    return run_blocking(self, purpose, send_parting, function);
}

ddp_status errands_gather_state(ddp_buckets *set, int32_t index, ddp_optimizer_state *state) {
    worker *self = worker_of(set);
    collective purpose = {.signature = no_data};
    collective_set_purpose(&purpose, "gathering of tensor %" PRId32 " in bucket set %" PRIu64,
                           index, set->id);
    self->tensor = index;
    self->state = *state;
    ddp_status status = move_state(self, &purpose, send_gather, "ddp_buckets_gather_state");
    state->updates = self->state.updates;
    return status;
}

ddp_status errands_load_state(ddp_buckets *set, int32_t index, const ddp_optimizer_state *state) {
    worker *self = worker_of(set);
    collective purpose = {.signature = no_data};
    collective_set_purpose(&purpose,
                           "loading of tensor %" PRId32 " at update %" PRId64 " in bucket set "
                           "%" PRIu64,
                           index, state->updates, set->id);
    self->tensor = index;
    self->state = *state;
    return move_state(self, &purpose, send_load, "ddp_buckets_load_state");
}
