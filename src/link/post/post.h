/* The post office: tagged messages of any size between the ranks of a team, over whichever link
 * reaches each. This is the interface that sends, receives and the algorithms between hosts use.
 *
 * Messages travel on lines, which keep those of different communicators apart. A receive takes the
 * oldest message that fits it. All functions are thread-safe, and ranks are those of the team. */
#ifndef DDP_LINK_POST_POST_H
#define DDP_LINK_POST_POST_H

#include <stdatomic.h>

#include "kernels/reduce.h"
#include "link/link.h"
#include "link/shm/doorbell.h"
#include "link/team.h"

enum { POST_NOTE_BYTES = 704, POST_ACTIVITY_BYTES = 192, POST_ANY_RANK = -1 };
#define POST_NO_ACTIVITY "no operation yet"
#define POST_ANY_TAG UINT64_MAX
#define POST_PRIVATE_TAG (UINT64_MAX - 1) /* the only one that POST_ANY_TAG does not take */

typedef struct post_office post_office;
typedef struct line line;

/* Follows any number of sends and receives. Starts zeroed, and stays in use while any is pending.
 */
typedef struct batch {
    atomic_int pending;
    atomic_int failed_for; /* one more than the rank because of which one failed; else 0 */
    atomic_uint moves;     /* counts up whenever one of them gets further */
    bool is_reported;      /* follows one request, and then appears in line_take_finished */
    struct batch *next_finished;
} batch;

/* What is sent. The note is a small header, which arrives apart from the data. */
typedef struct letter {
    const void *data;
    size_t bytes;
    const void *note;
    size_t note_bytes;
} letter;

/* What was received. If `bytes` exceeds the room, no data was written. */
typedef struct receipt {
    void *note; /* the caller sets these two */
    size_t note_capacity;
    int32_t rank;
    uint64_t tag;
    size_t bytes, note_bytes;
} receipt;

typedef struct network_traffic {
    uint64_t sent, received;
} network_traffic;

/* What has become of a rank. A later one replaces an earlier one. */
typedef enum fate {
    FATE_ALIVE,
    FATE_CUT_OFF, /* some rank cannot reach it, but it may live on */
    FATE_ENDED,   /* it has destroyed its last communicator, or has exited */
    FATE_CRASHED, /* it is known to have exited without a word */
} fate;

typedef struct casualty {
    int rank, witness;
    fate fate;
    double since;
} casualty;

typedef struct standing {
    fate fate;
    bool is_lost; /* this rank can exchange nothing with it any more */
    bool is_gone; /* that, or it has left the line */
} standing;

typedef struct watch_terms {
    double heartbeat;                        /* seconds */
    bool (*has_ended)(void *user, int peer); /* for a rank of this host, by its rank in the job */
    void *user;
} watch_terms;

/* `near` reaches this host's ranks and `far`, which may be NULL, all others. The office destroys
 * them at its end, but not if this fails. It rings the bell whenever a batch may have moved. */
ddp_status post_create(const job *joined, transport *near, transport *far, doorbell *bell,
                       const kernel_set *kernels, post_office **created);

/* After every line is closed. Takes a moment at most to send what is left. */
void post_destroy(post_office *self);

/* Does a bounded amount of work. True if anything happened. */
bool post_progress(post_office *self);

/* For a few times a second, also while nothing is pending: answers the other ranks. */
void post_serve(post_office *self);

/* Before any other thread uses the office: starts to watch the next rank of the job, and waits a
 * moment for that connection and for the one from the rank before. */
void post_begin_watch(post_office *self, const watch_terms *terms);

/* For a few times a second after that. `activity` is what this rank tells those that ask. */
void post_watch(post_office *self, const char *activity);

/* Asks a rank of the job what it is doing, and gives what it said last, if that is recent. */
void post_ask_activity(post_office *self, int peer, char activity[POST_ACTIVITY_BYTES]);

/* From a process that is exiting in good order: keeps the others from taking that for a crash. */
void post_announce_exit(post_office *self);

/* Before a sleep on the bell: false if there is more to do first. */
bool post_arm(post_office *self);

/* To another host, a message of this size seldom has to wait until its receiver is ready, unless
 * the job is large. Equal on all ranks. */
size_t post_largest_letter(const post_office *self);

/* Whether line_cancel never waits for a rank on another host. */
bool post_can_take_back(const post_office *self);

network_traffic post_traffic(post_office *self);

/* All ranks of the team give the same id, which is never used twice. The team must stay until
 * close. Messages may come before a line is open. */
ddp_status line_open(post_office *office, uint64_t id, const team *ranks, line **opened);

/* Needs no request to be pending. Leaves the line, unless that is done. */
void line_close(line *self);

/* The letter's memory, and the receipt, stay in use while the request is pending. Without a
 * receipt, a message of another size than `room` is a failure. */
void line_send(line *self, batch *follower, int to, uint64_t tag, letter sent);
void line_receive(line *self, batch *follower, int from, uint64_t tag, void *data, size_t room,
                  receipt *filled);

/* The reported batches that have finished, oldest first. */
batch *line_take_finished(line *self);

/* Fails every pending request. On return none uses its memory. If the link cannot take back
 * what is on its way, a rank that does not take that within a second is given up for the whole job.
 */
void line_cancel(line *self);

/* This rank serves no operation after number `completed`. Ranks that wait for it find that out, and
 * get the cause, which may be NULL. With `announces` the whole team is told at once. */
void line_leave(line *self, uint64_t completed, const void *cause, size_t bytes, bool announces);

/* The first operation that some rank is known not to serve, or 0; and that rank. Cheap. */
uint64_t line_first_unserved(const line *self);
int line_first_leaver(line *self);

/* Copies the first cause that any rank gave, if there is one of exactly this size. */
bool line_find_cause(line *self, void *cause, size_t bytes);

/* Completes a sentence that starts with the rank for which a batch failed. True if that rank is
 * gone without a word, so that news of a cause may still be on its way. */
bool line_explain(line *self, int rank, char *why, size_t capacity);

/* The member whose fate is the worst, and of several the first to meet it. Cheap. */
casualty line_find_casualty(line *self);

void line_survey(line *self, standing *by_rank);

/* For a line whose ranks all count the same operations: this rank has started that one. */
void line_start_operation(line *self, uint64_t number);

/* True if some rank is known not to have started it, so that none can have completed it. */
bool line_awaits_absentee(line *self);

/* For a few times a second: finds out whether the rank has left or is gone. */
void line_ask(line *self, int rank);

/* For a few times a second while requests are stuck: finds out whether their ranks are gone, and
 * for whom those wait in turn. */
void line_inquire(line *self);

/* Marks the ranks at the end of those chains; while none is known, the ranks that are awaited. A
 * team of moderate size is asked as a whole too, so that the next call marks all its absentees. */
void line_find_late(line *self, bool *by_rank);

#endif
