/* The engine of a worker's queue. An operation waits for the courier: for a bucket's sums, or for
 * the answers to an errand's requests. While it is blocked, this finds out whose fault that is. */
#include "base/clock.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/text.h"
#include "comm/deadline.h"
#include "comm/queue.h"
#include "train/server/worker.h"

/* A server that has not answered by then is busy, or not running. */
#define SECONDS_TO_ANSWER_A_PING 0.5

static worker *worker_in(channel *own_end) { return (worker *)own_end; }

static bool is_bucket(const ddp_work *work) {
    return work->submitted.call.signature.kind == COLLECTIVE_ALLREDUCE;
}

static void report_lost_workers(worker *self) {
    const ddp_comm *comm = self->set->comm;
    for (int32_t rank = 0; rank < comm->size; rank++) {
        pthread_mutex_lock(&self->lock);
        while (rank < comm->size && self->fates[rank] != PEER_LOST) rank++;
        if (rank < comm->size) self->fates[rank] = PEER_LOST_AND_REPORTED;
        pthread_mutex_unlock(&self->lock);
        if (rank == comm->size) return;
        failure news = {0};
        failure_append_rank(&news, &comm->team, rank);
        log_write(DDP_LOG_WARNING,
                  "%s has died, failed or been cut off. The other workers train on without it.",
                  news.message);
    }
}

static void start(channel *own_end, collective *call, uint64_t number) {
    (void)number;
    worker *self = worker_in(own_end);
    self->running = LIST_OWNER(call, ddp_work, submitted.call);
    self->suspected_at = 0;
    if (is_bucket(self->running)) return;
    if (buckets_are_asynchronous(self->set)) report_lost_workers(self);
    pthread_mutex_lock(&self->lock);
    LIST_OWNER(self->running, errand, work)->send(self);
    pthread_mutex_unlock(&self->lock);
    courier_wake(self);
}

/* In the order of the slices, whenever they came. One source counts the squares for all. */
static void add_statistics(const worker *self, bucket *whole) {
    const int32_t *first = &self->parts.first_of_bucket[bucket_index(whole)];
    float_mode callers = float_mode_set_default();
    for (int32_t i = first[0]; i < first[1]; i++) {
        if (slice_carrier(&self->parts.slices[i], self->mate_count) == self->place)
            stats_add_unscaled(&whole->fused.stats, &self->found[i], 1);
    }
    float_mode_restore(callers);
    if (self->source != 0 && !buckets_are_asynchronous(self->set))
        whole->fused.stats.sum_of_squares = 0;
}

static engine_step advance(channel *own_end, traffic *moved, failure *cause) {
    (void)cause;
    worker *self = worker_in(own_end);
    if (self->lost_link >= 0) return STEP_BLOCKED;
    if (!is_bucket(self->running)) return self->awaited == 0 ? STEP_DONE : STEP_BLOCKED;
    if (self->running->submitted.call.is_withdrawn) return STEP_DONE;
    if (self->landed_count <= self->done_count) return STEP_BLOCKED;
    bucket *whole = bucket_of_reduction(self->running);
    engine_step outcome = mates_share(self, whole, moved);
    if (outcome != STEP_DONE) return outcome;
    add_statistics(self, whole);
    self->done_count++;
    return STEP_DONE;
}

/* ---- While it is blocked ---- */

static void begin_failure(const worker *self, ddp_status status, int32_t rank, failure *cause) {
    failure_begin(cause, status, rank, &self->running->submitted.call, self->queue.completed + 1);
}

static int32_t rank_of(const server_link *each) { return each->is_shared ? each->sponsor : -1; }

/* A rank that is gone and still needed, or -1. */
static int32_t find_missing_rank(const worker *self) {
    bool is_gone = false;
    int32_t late = mates_find_awaited(self, &is_gone);
    if (is_gone) return late;
    for (const server_link *each = self->links; each < self->links + self->link_count; each++) {
        if (each->awaits_push && each->awaited_rank >= 0 && self->fates[each->awaited_rank])
            return each->awaited_rank;
    }
    return -1;
}

static bool describe_loss(const worker *self, failure *cause) {
    if (self->lost_link >= 0) {
        const server_link *ended = &self->links[self->lost_link];
        begin_failure(self, DDP_ERROR_PEER_LOST, rank_of(ended), cause);
        cause->status = link_explain_end(ended, cause);
        return true;
    }
    int32_t missing = find_missing_rank(self);
    if (missing < 0) return false;
    failure_describe_loss(cause, &self->set->comm->team, &self->running->submitted.call,
                          self->queue.completed + 1, missing, "has exited or was killed", false);
    return true;
}

/* Pings the servers, and gives the one that has been silent for longest, or NULL. */
static const server_link *listen_to_servers(worker *self, double gap) {
    const server_link *most_silent = NULL;
    for (server_link *each = self->links; each < self->links + self->link_count; each++) {
        if (each->link.error) continue;
        if (!each->is_pinged) {
            stream_send(&each->link, (frame){.kind = FRAME_PING}, NULL);
            stream_flush(&each->link);
        }
        uint64_t bytes = each->link.sent + each->link.received;
        each->silence = each->is_pinged && bytes == each->bytes_checked ? each->silence + gap : 0;
        each->bytes_checked = bytes;
        each->is_pinged = true;
        if (!most_silent || each->silence > most_silent->silence) most_silent = each;
    }
    return most_silent;
}

static bool knows_late_rank(const worker *self) {
    bool is_gone = false;
    bool knows = mates_find_awaited(self, &is_gone) >= 0;
    for (int32_t i = 0; i < self->link_count; i++) knows |= self->links[i].awaited_rank >= 0;
    return knows;
}

/* Gives the seconds for which servers alone have held the operation up, and describes that. */
static double find_late_server(worker *self, double gap, failure *cause) {
    const server_link *silent = listen_to_servers(self, gap);
    if (silent && silent->silence > 0) {
        begin_failure(self, DDP_ERROR_TIMEOUT, rank_of(silent), cause);
        link_append_server(cause, silent);
        failure_append(cause, " has not answered");
        /* Ranks that wait for this one would give up at the same moment, and blame it. */
        double lead = deadline_timeout_of(self->running) / 10;
        return silent->silence +
               (lead < SECONDS_TO_ANSWER_A_PING ? lead : SECONDS_TO_ANSWER_A_PING);
    }
    begin_failure(self, DDP_ERROR_TIMEOUT, -1, cause);
    failure_append(cause, "the servers have not answered");
    return knows_late_rank(self) ? 0 : self->queue.stalled - SECONDS_TO_ANSWER_A_PING;
}

static bool is_overdue(worker *self, double seconds, failure *cause) {
    double timeout = deadline_timeout_of(self->running);
    if (seconds >= timeout) {
        failure_append(cause,
                       " within %g s. It may be suspended, swapped out or overloaded. Look "
                       "there, or raise LIBDDP_TIMEOUT.",
                       timeout);
        return true;
    }
    bool is_late = seconds >= self->set->comm->context->settings.late_warning;
    if (is_late && !self->has_warned) {
        log_write(DDP_LOG_WARNING, "%s for %.1f s. The timeout is %g s.", cause->message, seconds,
                  timeout);
    }
    self->has_warned = is_late;
    return false;
}

static bool inspect(channel *own_end, failure *cause) {
    worker *self = worker_in(own_end);
    const queue *of_set = &self->set->queue;
    bool is_alone = buckets_are_asynchronous(self->set);
    if (!is_alone && of_set->engine->find_failure(of_set->channel, cause)) return true;
    if (is_alone) report_lost_workers(self);

    pthread_mutex_lock(&self->lock);
    double gap = self->queue.stalled > self->stall_checked
                     ? self->queue.stalled - self->stall_checked
                     : self->queue.stalled;
    if (self->moves != self->moves_checked) self->queue.stalled = 0;
    self->moves_checked = self->moves;
    self->stall_checked = self->queue.stalled;
    bool has_loss = describe_loss(self, cause);
    double seconds = has_loss ? 0 : find_late_server(self, gap, cause);
    pthread_mutex_unlock(&self->lock);
    if (!has_loss) return is_overdue(self, seconds, cause);
    if (self->suspected_at == 0) self->suspected_at = clock_now();
    return is_alone || cause->rank < 0 ||
           clock_now() - self->suspected_at >= SECONDS_FOR_NEWS_OF_A_LOSS;
}

static void find_late(channel *own_end, bool *by_rank) {
    worker *self = worker_in(own_end);
    memset(by_rank, 0, (size_t)self->set->comm->size);
    bool is_gone = false;
    int32_t late_mate = mates_find_awaited(self, &is_gone);
    bool all_answer = true;
    pthread_mutex_lock(&self->lock);
    for (int32_t i = 0; i < self->link_count; i++)
        all_answer &= self->links[i].silence < SECONDS_TO_ANSWER_A_PING;
    for (int32_t i = 0; all_answer && i < self->link_count; i++) {
        if (self->links[i].awaited_rank >= 0) by_rank[self->links[i].awaited_rank] = true;
    }
    pthread_mutex_unlock(&self->lock);
    if (all_answer && late_mate >= 0) by_rank[late_mate] = true;
}

/* ---- The queue ---- */

static void leave(channel *own_end, uint64_t completed, const failure *cause) {
    (void)completed;
    if (cause) mates_leave(worker_in(own_end));
    courier_halt(worker_in(own_end), !cause);
}

/* For abandon and close, which come after leave. */
static void do_nothing(channel *own_end) { (void)own_end; }

void operations_open(worker *self) {
    static const engine_functions functions = {.start = start,
                                               .advance = advance,
                                               .inspect = inspect,
                                               .find_late = find_late,
                                               .abandon = do_nothing,
                                               .leave = leave,
                                               .close = do_nothing};
    ddp_comm *comm = self->set->comm;
    context_lock(comm->context);
    self->queue.bucket_set = self->set->id;
    queue_open_locked(&self->queue, comm, &(engine){&functions}, (channel *)self);
    context_unlock(comm->context);
}

static void end_bucket(ddp_work *reduction, ddp_status status) {
    step_end_substitution_locked(bucket_of_reduction(reduction),
                                 status == DDP_OK && !reduction->submitted.call.is_withdrawn);
}

static void send_off(worker *self, bucket *next) {
    bool is_sound = self->set->comm->failure.status == DDP_OK;
    if (is_sound && !next->reduction.submitted.call.is_withdrawn) courier_hand_over(self, next);
    queue_submit_locked(&self->queue, &next->reduction);
}

static void pass_gate(ddp_work *gate, ddp_status status) {
    (void)status; /* a failure has poisoned the communicator, which fails the reduction too */
    ddp_buckets *set = gate->owner;
    worker *self = worker_of(set);
    bucket *next = &set->buckets[LIST_OWNER(gate, bucket_trip, gate) - self->trips];
    next->reduction.submitted.call.is_withdrawn = gate->submitted.call.is_withdrawn;
    send_off(self, next);
    step_end_part_locked(set);
}

/* The gate shows that all ranks have the bucket and know the step's terms, or that one cancels. */
void operations_launch_locked(bucket *next) {
    ddp_buckets *set = next->set;
    worker *self = worker_of(set);
    next->reduction.on_end_locked = end_bucket;
    if (!self->is_byteps) next->reduction.on_success = NULL;
    if (buckets_are_asynchronous(set)) {
        send_off(self, next);
        return;
    }
    char what[48] = "";
    text_append(what, sizeof what, "launch of bucket %d", bucket_index(next));
    ddp_work *gate = &self->trips[bucket_index(next)].gate;
    step_prepare_gate_locked(next, gate, what);
    gate->on_end_locked = pass_gate;
    queue_submit_locked(&set->queue, gate);
}
