#include "comm/device/flight.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "comm/comm.h"
#include "comm/device/watch.h"
#include "comm/progress.h"

/* After an abort, for a stream that something else holds up. */
#define SECONDS_TO_GIVE_UP 10.0

/* Between two looks of a waiting caller for a kernel that has faulted. */
#define SECONDS_FOR_HEALTH 0.5

static flight *flight_in(list *node) { return LIST_OWNER(node, flight, node); }

static bool has_room(const void *subject) {
    const attachment *device = subject;
    return !list_is_empty(&device->spare_flights) || device->flights_made < MOST_FLIGHTS ||
           device->comm->failure.status != DDP_OK;
}

static ddp_status make_spare(attachment *device) {
    flight *made = calloc(1, sizeof *made);
    if (!made) return status_fail_errno(ENOMEM, "Cannot start an operation on a GPU");
    made->device = device;
    made->mark = &device->board->marks[device->flights_made++];
    list_append(&device->spare_flights, &made->node);
    return DDP_OK;
}

ddp_status flight_start_locked(const launcher *caller, const collective *call, int32_t peer,
                               flight **started) {
    attachment *device = caller->device;
    ddp_comm *comm = device->comm;
    flights_land_locked(device);
    if (!has_room(device)) flights_wait_locked(caller, has_room, device);
    ddp_status status = comm_check_locked(comm, caller->function);
    if (status == DDP_OK && list_is_empty(&device->spare_flights)) status = make_spare(device);
    if (status != DDP_OK) return status;

    flight *self = flight_in(device->spare_flights.previous);
    list_move(&device->flights, &self->node);
    self->number++;
    self->holds = 1;
    self->host_operations = 0;
    self->is_sealed = self->is_awaited = false;
    self->timeout = comm->timeout;
    collective_copy(&self->call, call);
    self->call_number = 0;
    self->peer = peer;
    self->on_landed_locked = NULL;
    watch_wake_locked(comm->context);
    *started = self;
    return DDP_OK;
}

ddp_status flight_record_event(flight *self, gpu_stream stream) {
    gpu *device = self->device->gpu;
    ddp_status status = self->event ? DDP_OK : gpu_event_create(device, &self->event);
    return status == DDP_OK ? gpu_event_record(device, self->event, stream) : status;
}

void flight_seal(flight *self, gpu_stream stream) {
    ddp_comm *comm = self->device->comm;
    ddp_status status = gpu_mark_set(self->device->gpu, self->mark, self->number, stream);
    context_lock(comm->context);
    self->is_sealed = status == DDP_OK;
    if (status != DDP_OK) comm_fail_with_message_locked(comm, status);
    context_unlock(comm->context);
}

void flight_let_go_locked(flight *self) { self->holds--; }

static bool is_finished(const flight *self) {
    return !self->is_sealed || gpu_mark_is_passed(self->mark, self->number);
}

static void land(flight *self, bool is_idle) {
    attachment *device = self->device;
    list_move(&device->spare_flights, &self->node);
    device->stalled = 0;
    device->has_lost_flight |= !is_idle;
    if (self->on_landed_locked)
        self->on_landed_locked(self->owner, device->comm->failure.status, is_idle);
}

/* Until the abort has returned, NCCL may still enqueue what it was given. */
static void land_failed(attachment *device) {
    if (device->failed_at == 0) {
        device->failed_at = clock_now();
        device->board->is_spoiled = 1;
        if (device->nccl) nccl_comm_end(device->nccl, true);
    }
    bool gives_up = clock_now() - device->failed_at >= SECONDS_TO_GIVE_UP || device->has_faulted;
    bool is_quiet = !device->nccl || nccl_comm_has_ended(device->nccl);
    LIST_EACH(node, &device->flights) {
        flight *each = flight_in(node);
        bool is_idle = is_quiet && is_finished(each);
        if (each->holds == 0 && (is_idle || gives_up)) land(each, is_idle);
    }
}

void flights_land_locked(attachment *device) {
    if (list_is_empty(&device->flights)) return;
    if (device->comm->failure.status != DDP_OK) {
        land_failed(device);
        return;
    }
    /* NCCL's finish in order, so a long queue of them is not searched on every call. */
    int passed_over = 0;
    LIST_EACH(node, &device->flights) {
        flight *each = flight_in(node);
        if (each->holds == 0 && is_finished(each)) {
            land(each, true);
        } else if (each->is_sealed && ++passed_over == 4) {
            return;
        }
    }
}

static void check_health_locked(attachment *device) {
    ddp_comm *comm = device->comm;
    context_unlock(comm->context);
    ddp_status status = gpu_enter(device->gpu);
    if (status == DDP_OK) {
        status = gpu_check_health(device->gpu);
        gpu_leave(device->gpu);
    }
    context_lock(comm->context);
    if (status == DDP_OK) return;
    device->has_faulted = true;
    comm_fail_with_message_locked(comm, status);
}

typedef struct {
    attachment *device;
    bool (*is_met_locked)(const void *subject);
    const void *subject;
} landing_goal;

static bool lands_and_is_met(const void *subject) {
    const landing_goal *goal = subject;
    flights_land_locked(goal->device);
    return goal->is_met_locked(goal->subject);
}

wait_end flights_wait_for_locked(attachment *device, wait_goal goal) {
    const landing_goal inner = {device, goal.is_met_locked, goal.subject};
    double end = clock_now() + goal.seconds;
    bool has_limit = goal.seconds >= 0;
    goal.is_met_locked = lands_and_is_met;
    goal.subject = &inner;
    goal.polls = true;
    for (;;) {
        double left = end - clock_now();
        bool is_last = has_limit && left <= SECONDS_FOR_HEALTH;
        goal.seconds = !is_last ? SECONDS_FOR_HEALTH : left > 0 ? left : 0;
        wait_end how = progress_wait_locked(device->comm->context, &goal);
        if (how != WAIT_EXPIRED || is_last) return how;
        check_health_locked(device);
    }
}

void flights_wait_locked(const launcher *caller, bool (*is_met_locked)(const void *subject),
                         const void *subject) {
    wait_goal goal = {.is_met_locked = is_met_locked,
                      .subject = subject,
                      .seconds = -1,
                      .is_interruptible = caller->is_interruptible,
                      .awaits_callbacks = caller->awaits_callbacks};
    if (flights_wait_for_locked(caller->device, goal) == WAIT_MET) return;
    comm_fail_here_locked(caller->device->comm, DDP_ERROR_INTERRUPTED, "was interrupted in %s.",
                          caller->function);
    goal.is_interruptible = false;
    flights_wait_for_locked(caller->device, goal);
}

static bool has_none(const void *subject) {
    return list_is_empty(&((const attachment *)subject)->flights);
}

static bool has_none_awaited(const void *subject) {
    const list *flights = &((const attachment *)subject)->flights;
    for (list *node = flights->next; node != flights; node = node->next) {
        if (flight_in(node)->is_awaited) return false;
    }
    return true;
}

void flights_drain_locked(const launcher *caller, bool only_awaited) {
    launcher draining = *caller;
    draining.awaits_callbacks = true;
    flights_wait_locked(&draining, only_awaited ? has_none_awaited : has_none, caller->device);
}

void flights_free(attachment *device, bool is_entered) {
    LIST_EACH(node, &device->spare_flights) {
        flight *each = flight_in(node);
        if (is_entered) gpu_event_destroy(device->gpu, each->event);
        free(each);
    }
    list_init(&device->spare_flights);
}
