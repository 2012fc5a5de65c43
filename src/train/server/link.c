/* What a worker makes of a server's frames. */
#include <errno.h>
#include <inttypes.h>

#include "base/text.h"
#include "train/server/worker.h"

static void count_request(server_link *to) {
    to->awaited++;
    to->owner->awaited++;
}

void link_request(server_link *to, frame head, const void *body) {
    count_request(to);
    stream_send(&to->link, head, body);
}

void link_request_with_parcel(server_link *to, frame head, parcel *body) {
    count_request(to);
    stream_send_parcel(&to->link, head, body);
}

static const slice *slice_of(const server_link *from, int64_t slot) {
    const partition *parts = &from->owner->parts;
    return parts->by_server ? partition_find(parts, link_index(from), slot) : NULL;
}

/* Only what was asked for is written to the set's memory. */
static int place_body(void *user, const frame *head, void **body) {
    server_link *from = user;
    worker *self = from->owner;
    if (head->kind != FRAME_SUM && head->kind != FRAME_PARAMETER) {
        from->body = parcel_create(&self->pool, head->bytes);
        if (from->body) *body = from->body->data;
        return from->body ? 0 : -ENOMEM;
    }
    const slice *whole = slice_of(from, head->index);
    if (!whole || head->bytes != whole->plan.bytes || from->awaited == 0) return -EPROTO;
    bool is_sum = head->kind == FRAME_SUM;
    if (is_sum ? !self->is_byteps || !self->trips[whole->bucket].unanswered
               : !self->takes_parameters) {
        return -EPROTO;
    }
    *body = (is_sum ? self->set->data : self->set->parameters) + whole->offset;
    return 0;
}

static int take_sum(server_link *from, const frame *head) {
    worker *self = from->owner;
    const slice *whole = slice_of(from, head->index);
    if (!whole || self->trips[whole->bucket].unanswered == 0) return -EPROTO;
    if (self->is_byteps && head->bytes == 0)
        memset(self->set->data + whole->offset, 0, whole->plan.bytes);
    self->found[whole - self->parts.slices] =
        (reduce_stats){head->sum_of_squares, head->max_abs, head->flags & FLAG_NOT_FINITE};
    self->trips[whole->bucket].unanswered--;
    window_note_answer(&self->window, whole->plan.bytes);
    return 0;
}

static int take_state(server_link *from, const frame *head) {
    worker *self = from->owner;
    const slice *whole = slice_of(from, head->index);
    if (!whole || !self->takes_state || whole->plan.tensor != self->tensor ||
        (head->flags & ~FLAGS_OF_STATE) ||
        head->bytes != slice_body_bytes(&whole->plan, head->flags)) {
        return -EPROTO;
    }
    size_t offset = slice_state_offset(whole, self->set);
    for (piece_array which = 0; from->body && which < PIECE_ARRAYS; which++) {
        const char *sent =
            slice_find_array(&whole->plan, head->flags, from->body->data, 1U << which);
        char *wanted = state_array(&self->state, which);
        if (sent && wanted) memcpy(wanted + offset, sent, slice_array_bytes(&whole->plan));
    }
    /* A worker that died in an update may have reached only some of the servers. */
    if (head->updates > self->state.updates) self->state.updates = head->updates;
    return 0;
}

static int take_answer(server_link *from, const frame *head) {
    if (from->awaited == 0) return -EPROTO;
    int error = 0;
    if (head->kind == FRAME_SUM) error = take_sum(from, head);
    if (head->kind == FRAME_STATE) error = take_state(from, head);
    if (error) return error;
    if (head->kind == FRAME_DONE) from->door = head->index;
    from->awaited_rank = -1;
    from->awaited--;
    from->owner->moves++;
    from->owner->awaited--;
    return 0;
}

static int take_pong(server_link *from, const frame *head) {
    worker *self = from->owner;
    const slice *whole = slice_of(from, head->slice);
    if (head->index < -1 || head->index >= self->source_count) return -EPROTO;
    from->is_pinged = false;
    from->awaits_push = whole != NULL;
    from->awaited_rank = head->index;
    if (whole && head->index >= 0 && self->is_byteps) {
        const topology *hosts = &self->set->comm->team.hosts;
        int32_t place = slice_carrier(whole, topology_host_size(hosts, head->index));
        from->awaited_rank = topology_rank_at(hosts, head->index, place);
    }
    if (head->number != from->progress) self->moves++;
    from->progress = head->number;
    return 0;
}

static int take_news(worker *self, const frame *head) {
    const ddp_comm *comm = self->set->comm;
    if (head->index < 0 || head->index >= comm->size) return -EPROTO;
    if (head->index == comm->rank) return 0;
    if (head->kind == FRAME_STOP) {
        if (self->stop_rank < 0) self->stop_rank = head->index;
    } else if (self->fates[head->index] == PEER_PRESENT) {
        self->fates[head->index] = head->flags & FLAG_LOST ? PEER_LOST : PEER_LEFT;
    }
    return 0;
}

static int take_failure(server_link *from, const frame *head) {
    from->told_status = head->index >= DDP_ERROR_ARGUMENT ? head->index : DDP_ERROR_SYSTEM;
    char text[sizeof from->told] = "has failed.";
    if (head->bytes) text_copy(text, size_min(sizeof text, head->bytes + 1), from->body->data);
    text_copy_printable(from->told, sizeof from->told, text);
    return -EPIPE;
}

static int act_on(server_link *from, const frame *head) {
    switch (head->kind) {
    case FRAME_SUM:
    case FRAME_STATE:
    case FRAME_DONE:
        return take_answer(from, head);
    case FRAME_PARAMETER:
        from->awaited_rank = -1;
        from->owner->moves++;
        return 0;
    case FRAME_PONG:
        return take_pong(from, head);
    case FRAME_STOP:
    case FRAME_DEPARTURE:
        return take_news(from->owner, head);
    case FRAME_FAILURE:
        return take_failure(from, head);
    default:
        return -EPROTO;
    }
}

static int take_frame(void *user, const frame *head) {
    server_link *from = user;
    int error = act_on(from, head);
    parcel_release(&from->body);
    return error;
}

void link_receive(server_link *from) {
    static const stream_reader reader = {place_body, take_frame};
    stream_receive(&from->link, &reader, from);
}

void link_watch(const server_link *from, struct pollfd *watched) {
    *watched = (struct pollfd){.fd = from->link.error ? -1 : from->link.fd,
                               .events = POLLIN | (stream_has_output(&from->link) ? POLLOUT : 0)};
}

void link_append_server(failure *cause, const server_link *named) {
    const team *ranks = &named->owner->set->comm->team;
    const job_member *sponsor = &ranks->job->members[ranks->job_ranks[named->sponsor]];
    failure_append(cause, "server %" PRId32 " (", link_index(named));
    if (named->is_shared) failure_append(cause, "in rank %" PRId32 ", ", named->sponsor);
    if (!named->is_shared) failure_append(cause, "%s", named->address.text);
    if (named->address.is_name)
        failure_append(cause, named->is_shared ? "%s" : " on %s", sponsor->host);
    if (named->pid) failure_append(cause, ", pid %" PRId32, named->pid);
    failure_append(cause, ")");
}

ddp_status link_explain_end(const server_link *ended, failure *cause) {
    int error = ended->link.error;
    const ddp_buckets *set = ended->owner->set;
    if (error == -ENOMEM) {
        failure_append_rank(cause, &set->comm->team, set->comm->rank);
        failure_append(cause, " has run out of memory for its messages to ");
        link_append_server(cause, ended);
        failure_append(cause, ".");
        return DDP_ERROR_RESOURCE;
    }
    link_append_server(cause, ended);
    if (ended->told_status == DDP_ERROR_PEER_LOST) {
        const char *remedy =
            buckets_are_asynchronous(set)
                ? "Call ddp_buckets_settle on all ranks before any destroys the set"
                : "Look for an error on that rank";
        failure_append(cause, " %s. %s.", ended->told,
                       ended->is_shared ? remedy : "Keep it running until the job has ended");
    } else if (ended->told_status) {
        failure_append(cause, " %s", ended->told);
    } else if (error == -EPROTO) {
        failure_append(cause, " has sent a malformed message.");
        return DDP_ERROR_MISMATCH;
    } else if (error == -ETIMEDOUT || error == -EHOSTUNREACH || error == -ENETUNREACH) {
        failure_append(cause,
                       " has not answered for %g s: its host is down, or the network to it is cut. "
                       "If the network may pause for that long, raise LIBDDP_HEARTBEAT.",
                       set->comm->context->settings.heartbeat);
    } else {
        failure_append(cause, " has exited or was killed. See its own output, or the kernel's log "
                              "for a kill for lack of memory.");
    }
    return ended->told_status ? ended->told_status : DDP_ERROR_PEER_LOST;
}
