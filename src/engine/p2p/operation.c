/* Takes one operation through its phases, and says why it cannot complete. */
#include "base/clock.h"
#include "engine/p2p/channel.h"

/* The rank that finds the wrong count tells at once, unless it dies first. */
#define SECONDS_FOR_NEWS_OF_COUNTS 5.0

/* By then every answer that a rank is absent is newer than the news of a loss. */
#define SECONDS_FOR_FRESH_ANSWERS 1.0

void p2p_start(channel *self, collective *call, uint64_t number) {
    self->call = call;
    self->number = number;
    self->phase = PHASE_NEW;
    self->window.is_ahead = false;
    line_start_operation(self->line, number);
    self->plan = plan_make(call, self->team, self->engine->rules);
    plan_log(&self->plan, call, number, self->team, self->engine->rules);
}

void p2p_abandon(channel *self) {
    line_cancel(self->line);
    workbench_return(self);
}

bool p2p_find_failure(channel *self, failure *cause) {
    failure theirs;
    return line_find_cause(self->line, &theirs, sizeof theirs) &&
           failure_adopt(cause, &theirs, self->team);
}

static engine_step await_news(channel *self, const failure *suspected, double seconds) {
    self->suspicion = *suspected;
    self->news_due = clock_now() + seconds;
    self->phase = PHASE_AWAITING_NEWS;
    return STEP_MOVED;
}

static bool find_mismatch(channel *self, failure *cause) {
    const testimony *known = &self->opening.own;
    if (!known->is_divided) return false;
    /* A rank that has failed for another reason explains why the calls no longer pair up. */
    if (p2p_find_failure(self, cause) && cause->status != DDP_ERROR_MISMATCH) return true;
    failure_describe_mismatch(cause, self->team, self->call, self->number, &known->odd,
                              known->odd_label, &known->usual, known->usual_label);
    return true;
}

engine_step p2p_fail_for(channel *self, int rank, failure *cause) {
    if (p2p_find_failure(self, cause) || find_mismatch(self, cause)) return STEP_FAILED;
    char how[256];
    bool is_silent = line_explain(self->line, rank, how, sizeof how);
    failure_describe_loss(cause, self->team, self->call, self->number, rank, how, !is_silent);
    bool has_witnesses = is_silent && self->team->size > 2;
    return has_witnesses ? await_news(self, cause, SECONDS_FOR_NEWS_OF_A_LOSS) : STEP_FAILED;
}

static engine_step fail_here(channel *self, ddp_status status, failure *cause) {
    failure_describe_local(cause, status, self->team, self->call, self->number);
    return STEP_FAILED;
}

static engine_step run_tasks(channel *self, failure *cause) {
    engine_step step = tasks_advance(self, cause);
    if (step != STEP_DONE || self->window.functions != &count_check_tasks) return step;
    failure_begin(cause, DDP_ERROR_MISMATCH, -1, self->call, self->number);
    failure_append(cause, "a rank expects another count than it is sent. Give both ends the same.");
    return await_news(self, cause, SECONDS_FOR_NEWS_OF_COUNTS);
}

static const task_functions *tasks_of_plan(const channel *self) {
    return self->plan.method == METHOD_DIRECT ? &direct_tasks : &pipeline_tasks;
}

/* Only if tasks will follow: a device's call may still be withdrawn by the other rank. Without a
 * root both ranks are busy sending, and a head start measures no faster. */
static bool may_start_ahead(const channel *self) {
    const collective *call = self->call;
    const collective_shape *shape = collective_shape_of(call);
    return (shape->root_sends || shape->root_receives) && self->plan.method >= METHOD_PIPELINE &&
           plan_is_for_pair(self->team) &&
           (!self->plan.pack_bytes || self->opening.own.lacks_pack) &&
           !(call->signature.flags & SIGNATURE_DEVICE) && post_can_take_back(self->engine->office);
}

static engine_step start_ahead(channel *self, failure *cause) {
    ddp_status status = tasks_start(self, tasks_of_plan(self), true);
    if (status != DDP_OK) return fail_here(self, status, cause);
    return tasks_advance(self, cause) == STEP_FAILED ? STEP_FAILED : STEP_MOVED;
}

static engine_step conclude_opening(channel *self, failure *cause) {
    if (find_mismatch(self, cause)) return STEP_FAILED;
    const testimony *all = &self->opening.own;
    self->call->is_withdrawn = all->is_withdrawn;
    atomic_store_explicit(&self->least_waited, all->slowest.waited, memory_order_relaxed);
    atomic_store_explicit(&self->slowest, (int)all->slowest.rank, memory_order_relaxed);
    if (all->is_withdrawn || self->plan.method == METHOD_NONE) return STEP_DONE;
    if (self->plan.method == METHOD_GATHER || self->plan.method == METHOD_COMBINE) {
        opening_deliver(self);
        return STEP_DONE;
    }
    if (self->plan.pack_bytes && !all->lacks_pack && all->balance == 0) {
        if (packs_deliver(self)) return STEP_DONE;
        return fail_here(self, status_fail(DDP_ERROR_MISMATCH, "it was sent a malformed block."),
                         cause);
    }
    if (self->window.is_ahead && all->balance == 0) {
        tasks_end_head_start(self);
    } else {
        (self->window.is_ahead ? p2p_abandon : workbench_return)(self);
        ddp_status status =
            tasks_start(self, all->balance == 0 ? tasks_of_plan(self) : &count_check_tasks, false);
        if (status != DDP_OK) return fail_here(self, status, cause);
    }
    self->phase = PHASE_TASKS;
    engine_step step = run_tasks(self, cause); /* at once, so that what comes next has its place */
    return step == STEP_BLOCKED ? STEP_MOVED : step;
}

static engine_step run_phase(channel *self, failure *cause) {
    if (self->phase == PHASE_AWAITING_NEWS) {
        return p2p_find_failure(self, cause) ? STEP_FAILED : STEP_BLOCKED;
    }
    if (self->phase == PHASE_TASKS) return run_tasks(self, cause);
    bool is_new = self->phase == PHASE_NEW;
    if (is_new) {
        ddp_status status = opening_start(self);
        if (status != DDP_OK) return fail_here(self, status, cause);
        self->phase = PHASE_OPENING;
    }
    engine_step step = opening_advance(self, cause);
    if (step == STEP_DONE) return conclude_opening(self, cause);
    bool starts_ahead =
        is_new && step == STEP_MOVED && self->phase == PHASE_OPENING && may_start_ahead(self);
    return starts_ahead ? start_ahead(self, cause) : step;
}

engine_step p2p_advance(channel *self, traffic *moved, failure *cause) {
    self->reducer.traffic = moved;
    /* Receives go first, so that what has come meanwhile lands in its place, without a copy. */
    if (self->phase != PHASE_NEW) post_progress(self->engine->office);
    engine_step step = run_phase(self, cause);
    if (step == STEP_DONE) workbench_return(self);
    if (step != STEP_BLOCKED || self->phase == PHASE_AWAITING_NEWS) return step;
    uint64_t unserved = line_first_unserved(self->line);
    if (unserved == 0 || unserved > self->number) return STEP_BLOCKED;
    return p2p_fail_for(self, line_first_leaver(self->line), cause);
}

/* A rank that has exited may have completed the operation first, unless another has yet to start
 * it. If all have started, whoever still needs that rank finds out by itself. */
static bool find_casualty(channel *self, failure *cause) {
    casualty lost = line_find_casualty(self->line);
    if (lost.fate == FATE_ALIVE || clock_now() - lost.since < SECONDS_FOR_FRESH_ANSWERS)
        return false;
    if (lost.fate != FATE_CUT_OFF && !line_awaits_absentee(self->line)) return false;
    if (!p2p_find_failure(self, cause))
        failure_describe_casualty(cause, self->team, self->call, self->number, &lost);
    return true;
}

bool p2p_inspect(channel *self, failure *cause) {
    if (self->phase == PHASE_AWAITING_NEWS) {
        *cause = self->suspicion;
        return clock_now() >= self->news_due;
    }
    if (find_mismatch(self, cause) || find_casualty(self, cause)) return true;
    line_inquire(self->line);
    return false;
}
