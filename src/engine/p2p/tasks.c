/* Keeps a window of tasks running, and deals the scratch out to them as a ring. */
#include "engine/p2p/channel.h"

static task *task_at(const channel *self, uint64_t index) {
    return &self->bench->tasks[index % self->window.width];
}

ddp_status tasks_start(channel *self, const task_functions *functions, bool is_ahead) {
    size_t width = 32;
    size_t scratch_bytes = 0;
    if (functions == &pipeline_tasks) {
        /* Two rounds, in each of which every rank owns a piece. More would leave the cache. */
        const topology *hosts = self->plan.hosts;
        size_t round = (size_t)hosts->host_count * (size_t)hosts->most;
        width = size_min(size_max(2 * round, FEWEST_TASKS), MOST_TASKS);
        size_t wanted = 2 * size_max(width, 2 * round) * self->plan.chunk_bytes;
        if (collective_shape_of(self->call)->reduces)
            scratch_bytes = size_min(wanted, PLAN_MOST_SCRATCH);
    }
    self->window = (task_window){.functions = functions, .width = width, .is_ahead = is_ahead};
    return workbench_borrow(self, scratch_bytes);
}

void tasks_receive(channel *self, batch *follower, int from, uint64_t tag, char *data,
                   size_t bytes) {
    if (!self->window.is_ahead) {
        line_receive(self->line, follower, from, tag, data, bytes, NULL);
        return;
    }
    self->held[self->window.held_count++] = (held_receive){follower, from, tag, data, bytes};
    atomic_fetch_add(&follower->pending, 1);
}

void tasks_end_head_start(channel *self) {
    self->window.is_ahead = false;
    for (const held_receive *each = self->held; each < self->held + self->window.held_count;
         each++) {
        tasks_receive(self, each->follower, each->from, each->tag, each->data, each->bytes);
        atomic_fetch_sub(&each->follower->pending, 1);
    }
}

/* False if it has to wait for older tasks. No task's scratch wraps. */
static bool give_scratch(channel *self, task *next, size_t bytes) {
    task_window *window = &self->window;
    size_t capacity = self->bench->scratch_bytes;
    if (window->scratch_taken == window->scratch_freed && window->retired == window->started) {
        window->scratch_taken = window->scratch_freed = 0;
    }
    size_t start = window->scratch_taken;
    if (bytes > 0) {
        if (start % capacity + bytes > capacity) start = size_round_up(start, capacity);
        if (start + bytes - window->scratch_freed > capacity) return false;
        next->scratch = self->bench->scratch + start % capacity;
    }
    window->scratch_taken = next->scratch_end = start + bytes;
    return true;
}

static bool start_next(channel *self) {
    task_window *window = &self->window;
    if (window->is_exhausted || window->started - window->retired == window->width) return false;
    task *next = task_at(self, window->started);
    if (!window->has_next) {
        *next = (task){.index = window->started};
        window->next_scratch_bytes = 0;
        window->has_next = window->functions->describe(self, next, &window->next_scratch_bytes);
        window->is_exhausted = !window->has_next;
    }
    if (!window->has_next || !give_scratch(self, next, window->next_scratch_bytes)) return false;
    window->has_next = false;
    window->started++;
    window->functions->start(self, next);
    return true;
}

typedef struct {
    bool is_through; /* none of its messages is pending */
    int failed_for;
    unsigned moves;
} task_state;

static task_state look_at(const task *running) {
    task_state state = {.is_through = true};
    const batch *all[] = {&running->collected, &running->forwarded, &running->spread,
                          &running->sent};
    for (size_t i = 0; i < sizeof all / sizeof all[0]; i++) {
        state.is_through &= atomic_load(&all[i]->pending) == 0;
        if (!state.failed_for) state.failed_for = atomic_load(&all[i]->failed_for);
        state.moves += atomic_load_explicit(&all[i]->moves, memory_order_relaxed);
    }
    return state;
}

engine_step tasks_advance(channel *self, failure *cause) {
    task_window *window = &self->window;
    const task_functions *run = window->functions;
    bool has_moved = false;
    unsigned moves = 0;
    for (uint64_t index = window->retired; index < window->started || start_next(self); index++) {
        task *each = task_at(self, index);
        /* Looked at first: only a task that was through and then had no stage left is finished. */
        task_state state = look_at(each);
        if (state.failed_for) return p2p_fail_for(self, state.failed_for - 1, cause);
        bool has_proceeded = run->proceed && run->proceed(self, each);
        has_moved |= has_proceeded;
        moves += state.moves;
        if (index != window->retired || !state.is_through || has_proceeded || window->is_ahead)
            continue;
        if (run->find_fault && run->find_fault(self, each, cause)) return STEP_FAILED;
        window->scratch_freed = each->scratch_end;
        has_moved = true;
        if (++window->retired % window->width == 0) return STEP_MOVED; /* a bounded turn */
    }
    if (window->is_exhausted && window->retired == window->started) return STEP_DONE;
    has_moved |= moves != window->moves;
    window->moves = moves;
    return has_moved ? STEP_MOVED : STEP_BLOCKED;
}
