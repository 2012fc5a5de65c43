/* Lines: opening and closing them, and who has left one. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "link/post/office.h"

enum { MOST_DORMANT_LINES = 1024 };

#define SECONDS_TO_DRAIN 1.0

static line **chain_of(post_office *office, uint64_t id) { return &office->table[id % LINE_TABLE]; }

line *line_find(post_office *office, uint64_t id) {
    line *found = *chain_of(office, id);
    while (found && found->id != id) found = found->next_in_table;
    return found;
}

static void forget(line *self) {
    line **link = chain_of(self->office, self->id);
    while (*link != self) link = &(*link)->next_in_table;
    *link = self->next_in_table;
    list_remove(&self->in_lines);
    self->office->dormant_count--;
    free(self->has_left);
    free(self->cause);
    free(self);
}

void lines_free(post_office *office) {
    LIST_EACH(node, &office->dormant_lines) forget(LIST_OWNER(node, line, in_lines));
}

static void make_dormant(line *self) {
    post_office *office = self->office;
    if (office->dormant_count == MOST_DORMANT_LINES) {
        forget(LIST_OWNER(office->dormant_lines.next, line, in_lines));
    }
    self->team = NULL;
    list_move(&office->dormant_lines, &self->in_lines);
    office->dormant_count++;
}

static line *find_or_make(post_office *office, uint64_t id) {
    line *self = line_find(office, id);
    if (self) return self;
    self = calloc(1, sizeof *self);
    if (!self) return NULL;
    self->office = office;
    self->id = id;
    list_init(&self->in_lines);
    list_init(&self->requests);
    make_dormant(self);
    self->next_in_table = *chain_of(office, id);
    return *chain_of(office, id) = self;
}

ddp_status line_open(post_office *office, uint64_t id, const team *ranks, line **opened) {
    office_lock(office);
    line *self = find_or_make(office, id);
    if (self) {
        self->team = ranks;
        self->own_rank = ranks->rank;
        list_move(&office->open_lines, &self->in_lines);
        office->dormant_count--;
    }
    office_unlock(office);
    *opened = self;
    return self ? DDP_OK : status_fail_errno(ENOMEM, "Cannot open a line");
}

void line_close(line *self) {
    post_office *office = self->office;
    office_lock(office);
    if (!self->own_unserved) self->own_unserved = 1;
    receiving_drop_unexpected(self);
    free(self->has_left);
    free(self->is_absent);
    self->has_left = self->is_absent = NULL;
    make_dormant(self);
    office_unlock(office);
}

bool line_is_gone(const line *self, int peer) {
    return self->office->correspondents[peer].is_lost || (self->has_left && self->has_left[peer]);
}

/* ---- Departures ---- */

static void tell(const line *self, int peer, envelope_kind kind, int rank, uint64_t unserved) {
    const envelope outside = {.kind = kind, .rank = rank, .line = self->id, .tag = unserved};
    notice_queue(self->office, peer, outside, self->cause, self->cause_bytes);
}

void line_tell_departure(const line *self, int peer) {
    tell(self, peer, ENVELOPE_LEFT, self->own_rank, self->own_unserved);
}

/* Ranks a power of two ahead pass the news on. So it reaches all in a logarithmic number of steps,
 * over few new connections, and by several ways. */
static void spread_news(const line *self) {
    const team *ranks = self->team;
    for (int distance = 1; distance < ranks->size; distance *= 2) {
        tell(self, ranks->job_ranks[(ranks->rank + distance) % ranks->size], ENVELOPE_NEWS,
             self->first_leaver, atomic_load(&self->first_unserved));
    }
}

/* True if anything is new. */
static bool record_departure(line *self, int rank, uint64_t unserved, const void *cause,
                             size_t bytes) {
    void *copy = bytes > 0 && !self->cause ? malloc(bytes) : NULL;
    bool has_new_cause = copy != NULL;
    if (has_new_cause) {
        self->cause = memcpy(copy, cause, bytes);
        self->cause_bytes = bytes;
    }
    uint64_t known = atomic_load(&self->first_unserved);
    if (known != 0 && known <= unserved) return has_new_cause;
    self->first_leaver = rank;
    atomic_store(&self->first_unserved, unserved);
    return true;
}

void lines_hear_departure(post_office *office, int peer, const envelope *outside,
                          const packet *arrived) {
    line *self = find_or_make(office, outside->line);
    if (!self || self->own_unserved || outside->tag == 0) return;
    bool is_news =
        record_departure(self, outside->rank, outside->tag, arrived->body, arrived->body_bytes);
    if (is_news && self->team && outside->kind == ENVELOPE_NEWS) spread_news(self);
    if (outside->kind == ENVELOPE_NEWS) return;

    if (!self->has_left) self->has_left = calloc((size_t)office->job->size, sizeof(bool));
    if (self->has_left) self->has_left[peer] = true;
    if (self->team) requests_fail_with(self, peer);
}

void line_leave(line *self, uint64_t completed, const void *cause, size_t bytes, bool announces) {
    post_office *office = self->office;
    office_lock(office);
    if (!self->own_unserved) {
        const team *ranks = self->team;
        self->own_unserved = completed + 1;
        record_departure(self, ranks->rank, completed + 1, cause, bytes);
        if (announces) spread_news(self);
        /* Ahead of the end of the connection, which would otherwise be taken for the cause. */
        for (int rank = 0; announces && rank < ranks->size; rank++) {
            const correspondent *other = &office->correspondents[ranks->job_ranks[rank]];
            if (other->is_written_to || other->has_written) line_tell_departure(self, other->peer);
        }
        sending_flush(office);
        office->has_moved = true;
    }
    office_unlock(office);
}

uint64_t line_first_unserved(const line *self) { return atomic_load(&self->first_unserved); }

int line_first_leaver(line *self) {
    office_lock(self->office);
    int rank = self->first_leaver;
    office_unlock(self->office);
    return rank >= 0 && rank < self->team->size ? rank : self->team->rank;
}

bool line_find_cause(line *self, void *cause, size_t bytes) {
    if (line_first_unserved(self) == 0) return false;
    office_lock(self->office);
    bool is_found = self->cause && self->cause_bytes == bytes;
    if (is_found) memcpy(cause, self->cause, bytes);
    office_unlock(self->office);
    return is_found;
}

bool line_explain(line *self, int rank, char *why, size_t capacity) {
    office_lock(self->office);
    int peer = self->team->job_ranks[rank];
    const correspondent *other = &self->office->correspondents[peer];
    bool has_left = other->has_said_goodbye || (self->has_left && self->has_left[peer]);
    const char *text = "sent a message of an unexpected size";
    if (rank == self->team->rank) text = "has run out of memory";
    if (other->is_lost) text = other->why_lost ? other->why_lost : "is lost";
    if (has_left) text = "has left: it destroyed its communicator or bucket set";
    text_copy_printable(why, capacity, text);
    bool is_silent = other->is_lost && !has_left;
    /* The fault may be at either end of a connection. */
    if (is_silent && other->link == self->office->far) {
        bool is_whole = *text && text[strlen(text) - 1] == '.';
        text_append(why, capacity, is_whole ? " Rank %d found that." : ", as rank %d found",
                    self->team->rank);
    }
    office_unlock(self->office);
    return is_silent;
}

void line_cancel(line *self) {
    post_office *office = self->office;
    office_lock(office);
    LIST_EACH(node, &self->requests) request_end(office, LIST_OWNER(node, request, in_line), true);
    LIST_EACH(node, &self->requests) {
        request *each = LIST_OWNER(node, request, in_line);
        transport *link = office->correspondents[each->peer].link;
        if (link->functions->take_back) link->functions->take_back(link, each->peer, each);
    }
    double give_up_at = clock_now() + SECONDS_TO_DRAIN;
    while (!list_is_empty(&self->requests)) {
        if (clock_now() >= give_up_at) {
            const request *stuck = LIST_OWNER(self->requests.next, request, in_line);
            office_give_up(office, &office->correspondents[stuck->peer],
                           "was cut off, because it took no data while a communicator failed");
        }
        office_progress(office);
        bool has_moved = office->has_moved;
        office_unlock(office);
        if (!has_moved) usleep(200);
        office_lock(office);
    }
    office_unlock(office);
}
