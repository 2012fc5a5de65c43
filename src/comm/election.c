/* Paxos, with the ranks leading in turn. In a round the leader invites all, hears their reports,
 * proposes the members, and decides once they have assented. Whoever loses the leader, or its
 * patience, starts the next round, and a rank takes part only in the last that it has heard of.
 *
 * A rank that knows the verdict leaves the line with it as its cause. So the post office spreads
 * it, and repeats it to any rank that asks, however much later. */
#include "comm/election.h"

#include <errno.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/text.h"
#include "comm/ballot.h"
#include "comm/comm.h"
#include "comm/deadline.h"
#include "comm/progress.h"

/* For a rank that takes part to answer, and for a loss to be shown to be an exit. */
#define GRACE 1.5

/* Each rank may lead this often before the others give up. */
enum { TURNS = 3 };

/* A copy that stays as it is while it is being sent. */
typedef struct sent_paper {
    struct sent_paper *next;
    uint64_t bytes[];
} sent_paper;

typedef struct election {
    ddp_comm *comm;
    int size;
    line *line;
    double timeout;
    double elapsed, checked_at;
    standing *standings;

    paper *own; /* with this rank's round, and the members that it has accepted */
    paper *incoming;
    batch arrival, departures;
    receipt receipt;
    sent_paper *sent;
    double round_began, patience;
    bool is_invited, knows_of_leaver;

    /* As the leader: */
    paper **reports;
    bool *has_assented;
    paper *choice;
    bool has_proposed;
    double all_heard_at; /* 0 until every rank has reported or is gone */
} election;

static int leader_of(const election *self) {
    return (int)(self->own->round % (uint32_t)self->size);
}
static bool leads(const election *self) { return leader_of(self) == self->comm->rank; }
static double later(double a, double b) { return a > b ? a : b; }

static ddp_status out_of_memory(void) {
    return status_fail_errno(ENOMEM, "ddp_comm_shrink: cannot list the survivors");
}

enum { TO_ALL = -1 };

static ddp_status send_paper(election *self, paper *content, paper_kind kind, int to) {
    size_t bytes = paper_bytes(self->size);
    sent_paper *copy = malloc(sizeof *copy + bytes);
    if (!copy) return out_of_memory();
    content->kind = kind;
    memcpy(copy->bytes, content, bytes);
    copy->next = self->sent;
    self->sent = copy;
    for (int rank = 0; rank < self->size; rank++) {
        if (to == TO_ALL ? self->standings[rank].is_gone : rank != to) continue;
        line_send(self->line, &self->departures, rank, 0,
                  (letter){.data = copy->bytes, .bytes = bytes});
    }
    return DDP_OK;
}

static void forget_reports(election *self) {
    for (int rank = 0; rank < self->size; rank++) {
        free(self->reports[rank]);
        self->reports[rank] = NULL;
        self->has_assented[rank] = false;
    }
}

static ddp_status enter_round(election *self, uint32_t round) {
    self->own->round = round;
    self->round_began = self->elapsed;
    self->patience = later(self->timeout, self->elapsed + GRACE);
    self->is_invited = self->has_proposed = false;
    self->all_heard_at = 0;
    forget_reports(self);
    unsigned char *lost = self->own->maps + map_bytes(self->size);
    for (int rank = 0; rank < self->size; rank++) {
        if (self->standings[rank].is_lost != map_has(lost, rank)) map_flip(lost, rank);
    }
    ddp_status status =
        leads(self) ? send_paper(self, self->own, PAPER_INVITATION, TO_ALL) : DDP_OK;
    return status == DDP_OK ? send_paper(self, self->own, PAPER_REPORT, leader_of(self)) : status;
}

static bool names_members(const election *self, const paper *heard) {
    return heard->furthest >= 0 && heard->furthest < self->size &&
           map_has(heard->maps, heard->furthest);
}

static ddp_status hear(election *self, int from, const paper *heard) {
    if (heard->round < self->own->round || heard->round >= (uint32_t)(TURNS * self->size) ||
        (heard->accepted_in && !names_members(self, heard))) {
        return DDP_OK;
    }
    ddp_status status = heard->round > self->own->round ? enter_round(self, heard->round) : DDP_OK;
    if (status != DDP_OK) return status;
    if (heard->kind == PAPER_ASSENT) self->has_assented[from] = true;
    if (heard->kind == PAPER_REPORT && !self->reports[from]) {
        self->reports[from] = malloc(paper_bytes(self->size));
        if (!self->reports[from]) return out_of_memory();
        memcpy(self->reports[from], heard, paper_bytes(self->size));
    }
    if (leads(self) ? heard->kind == PAPER_PROPOSAL : from == leader_of(self)) {
        /* The leader's own wait, which began earlier, has to end first. */
        self->is_invited = true;
        self->patience = self->elapsed + self->timeout + (leads(self) ? 1 : 3) * GRACE;
    }
    if (heard->kind != PAPER_PROPOSAL) return DDP_OK;
    paper_copy_members(self->own, heard, self->size);
    return send_paper(self, self->own, PAPER_ASSENT, from);
}

static void listen_again(election *self) {
    self->arrival = (batch){0};
    self->receipt = (receipt){0};
    line_receive(self->line, &self->arrival, POST_ANY_RANK, 0, self->incoming,
                 paper_bytes(self->size), &self->receipt);
}

static bool has_arrived(const void *subject) {
    return atomic_load(&((const election *)subject)->arrival.pending) == 0;
}

static bool has_news(const void *subject) {
    const election *self = subject;
    return has_arrived(self) || (line_first_unserved(self->line) != 0 && !self->knows_of_leaver);
}

/* A receive also ends when some rank is lost. */
static ddp_status read_mail(election *self) {
    for (int letters = 0; letters < 2 * self->size && has_arrived(self); letters++) {
        bool is_whole = atomic_load(&self->arrival.failed_for) == 0 &&
                        self->receipt.bytes == paper_bytes(self->size);
        ddp_status status = is_whole ? hear(self, self->receipt.rank, self->incoming) : DDP_OK;
        if (status != DDP_OK) return status;
        listen_again(self);
    }
    return DDP_OK;
}

/* ---- Leading ---- */

static bool has_exited(const election *self, int rank) {
    return self->standings[rank].fate >= FATE_ENDED;
}

/* A rank that another cannot reach gets a moment to show that this one can. */
static bool is_awaited(const election *self, int rank) {
    const standing *known = &self->standings[rank];
    bool is_doubted = known->fate == FATE_CUT_OFF && self->elapsed >= self->round_began + GRACE;
    return !known->is_gone && !has_exited(self, rank) && !is_doubted;
}

static bool has_answered(const election *self, int rank) {
    return self->has_proposed ? self->has_assented[rank] || !self->reports[rank]
                              : self->reports[rank] != NULL;
}

static bool counts_for_majority(const election *self, int rank) {
    if (self->has_proposed) return self->has_assented[rank];
    return self->choice->accepted_in ? self->reports[rank] != NULL
                                     : map_has(self->choice->maps, rank);
}

static int count_if(const election *self, bool (*holds)(const election *, int)) {
    int count = 0;
    for (int rank = 0; rank < self->size; rank++)
        count += !has_exited(self, rank) && (!holds || holds(self, rank));
    return count;
}

static ddp_status refuse_minority(const election *self) {
    return status_fail(DDP_ERROR_EXCLUDED,
                       "ddp_comm_shrink: rank %d found no majority among the %d ranks that are not "
                       "known to have exited. The others may be training on, so end this rank.",
                       self->comm->rank, count_if(self, NULL));
}

/* DDP_OK once self->choice is decided. */
static ddp_status lead(election *self) {
    bool awaits_any = false;
    for (int rank = 0; rank < self->size; rank++) {
        if (!self->has_proposed && (self->standings[rank].is_gone || has_exited(self, rank))) {
            free(self->reports[rank]);
            self->reports[rank] = NULL;
        }
        if (has_answered(self, rank) || !is_awaited(self, rank)) continue;
        awaits_any = true;
        if (rank != self->comm->rank) line_ask(self->line, rank);
    }
    if (awaits_any && self->elapsed < self->patience) return DDP_PENDING;

    if (!self->has_proposed) ballot_choose(self->choice, self->reports, self->size);
    if (2 * count_if(self, counts_for_majority) <= count_if(self, NULL)) {
        if (self->all_heard_at == 0) self->all_heard_at = self->elapsed + CLOCK_TICK;
        return self->elapsed < self->all_heard_at + GRACE ? DDP_PENDING : refuse_minority(self);
    }
    if (self->has_proposed) return DDP_OK;
    self->has_proposed = true;
    self->all_heard_at = 0;
    self->patience = self->elapsed + self->timeout + GRACE;
    self->choice->round = self->own->round;
    self->choice->accepted_in = self->own->round + 1;
    ddp_status status = send_paper(self, self->choice, PAPER_PROPOSAL, TO_ALL);
    return status == DDP_OK ? DDP_PENDING : status;
}

/* ---- Following ---- */

static ddp_status follow(election *self) {
    int leader = leader_of(self);
    bool is_there = self->is_invited ? !self->standings[leader].is_gone : is_awaited(self, leader);
    if (is_there && self->elapsed < self->patience) {
        line_ask(self->line, leader);
        return DDP_PENDING;
    }
    uint32_t round = self->own->round + 1;
    while (self->standings[round % (uint32_t)self->size].is_gone) round++;
    if (round >= (uint32_t)(TURNS * self->size)) return refuse_minority(self);
    ddp_status status = enter_round(self, round);
    return status == DDP_OK ? DDP_PENDING : status;
}

static ddp_status take_turn(election *self) {
    self->elapsed += deadline_tick(&self->checked_at, clock_now());
    self->knows_of_leaver = line_first_unserved(self->line) != 0;
    /* In this order: a rank is gone only after its last word, which may be the verdict. */
    line_survey(self->line, self->standings);
    self->standings[self->comm->rank].is_gone = false;
    if (line_find_cause(self->line, self->choice, verdict_bytes(self->size)))
        return names_members(self, self->choice) ? DDP_OK : refuse_minority(self);
    ddp_status status = read_mail(self);
    if (status != DDP_OK) return status;
    return leads(self) ? lead(self) : follow(self);
}

static ddp_status run(election *self) {
    context *owner = self->comm->context;
    const wait_goal goal = {.is_met_locked = has_news,
                            .subject = self,
                            .seconds = 1.2 * CLOCK_TICK,
                            .is_interruptible = true};
    line_survey(self->line, self->standings);
    listen_again(self);
    ddp_status status = enter_round(self, 0);
    if (status != DDP_OK) return status;
    while ((status = take_turn(self)) == DDP_PENDING) {
        context_lock(owner);
        wait_end end = progress_wait_locked(owner, &goal);
        context_unlock(owner);
        if (end == WAIT_INTERRUPTED)
            return status_fail(DDP_ERROR_INTERRUPTED, "ddp_comm_shrink was interrupted.");
    }
    return status;
}

static ddp_status read_verdict(const election *self, survivors *chosen) {
    chosen->count = 0;
    for (int rank = 0; rank < self->size; rank++) {
        if (rank == self->choice->furthest) chosen->furthest = chosen->count;
        if (map_has(self->choice->maps, rank)) chosen->ranks[chosen->count++] = rank;
    }
    if (map_has(self->choice->maps, self->comm->rank)) return DDP_OK;
    return status_fail(DDP_ERROR_EXCLUDED,
                       "ddp_comm_shrink: %d of %d ranks went on without rank %d, which came too "
                       "late or could not reach them all. End this rank.",
                       chosen->count, self->size, self->comm->rank);
}

static void clean_up(election *self) {
    if (self->line) {
        line_cancel(self->line);
        line_close(self->line);
    }
    for (sent_paper *next; self->sent; self->sent = next) {
        next = self->sent->next;
        free(self->sent);
    }
    if (self->reports && self->has_assented) forget_reports(self);
    free((void *)self->reports);
    free(self->has_assented);
    free(self->standings);
    free(self->choice);
    free(self->incoming);
    free(self->own);
}

ddp_status election_hold(ddp_comm *comm, int64_t progress, double timeout, survivors *chosen) {
    size_t size = (size_t)comm->size;
    election self = {.comm = comm,
                     .size = comm->size,
                     .timeout = timeout,
                     .standings = calloc(size, sizeof *self.standings),
                     .own = calloc(1, paper_bytes(comm->size)),
                     .incoming = calloc(1, paper_bytes(comm->size)),
                     .choice = calloc(1, paper_bytes(comm->size)),
                     .reports = (paper **)calloc(size, sizeof *self.reports),
                     .has_assented = calloc(size, sizeof *self.has_assented)};
    bool has_memory = self.standings && self.own && self.incoming && self.choice && self.reports &&
                      self.has_assented;
    ddp_status status =
        has_memory ? line_open(comm->context->office, comm_name_part(comm, PART_ELECTION, 0),
                               &comm->team, &self.line)
                   : out_of_memory();
    if (status == DDP_OK) {
        self.own->progress = progress;
        status = run(&self);
        line_leave(self.line, 0, self.choice, status == DDP_OK ? verdict_bytes(self.size) : 0,
                   true);
    }
    if (status == DDP_OK) status = read_verdict(&self, chosen);
    clean_up(&self);
    return status;
}
