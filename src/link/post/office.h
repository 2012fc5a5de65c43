/* What the files of the post office have in common. Functions here need the office's lock held.
 *
 *     small, within the window:   LETTER -->
 *     any other:                  OFFER -->   <-- ACCEPT   PART --> ... PART -->
 *     or, if it is exposed:       OFFER -->   (reads it)   <-- PULLED   CONFIRM -->
 *     or, if it is not wanted:    OFFER -->   <-- DECLINE
 *
 * CONFIRM shows that the sender had not given up, and perhaps changed the memory, meanwhile. */
#ifndef DDP_LINK_POST_OFFICE_H
#define DDP_LINK_POST_OFFICE_H

#include <pthread.h>

#include "base/clock.h"
#include "base/list.h"
#include "base/numbers.h"
#include "base/pool.h"
#include "link/knock.h"
#include "link/post/post.h"

/* A rank that has not answered by then is not running. */
#define SECONDS_TO_ANSWER (5 * CLOCK_TICK)

typedef enum envelope_kind {
    ENVELOPE_LETTER = 1, /* the body is the data */
    ENVELOPE_OFFER,      /* the body is a ticket, or empty */
    ENVELOPE_ACCEPT,
    ENVELOPE_DECLINE,
    ENVELOPE_PART,
    ENVELOPE_PULLED,
    ENVELOPE_CONFIRM,
    ENVELOPE_CREDIT,  /* carries only what every envelope does */
    ENVELOPE_INQUIRY, /* answered by STATE or LEFT; `tag` is the sender's operation */
    /* `rank` is the one that holds the line up, or a BLAME_ constant, and `key` its distance. `tag`
     * is 1 if some rank has not started the operation in question, and `bytes` is the last that the
     * sender has. */
    ENVELOPE_STATE,
    ENVELOPE_LEFT,    /* `tag` is the first number unserved; the body is the cause, or empty */
    ENVELOPE_NEWS,    /* LEFT, passed on by another rank */
    ENVELOPE_GOODBYE, /* the end of the office */
    ENVELOPE_EXITING, /* the process is about to end, with the office open */
    ENVELOPE_PING,
    ENVELOPE_PONG,     /* the body is the sender's activity */
    ENVELOPE_OBITUARY, /* `tag` is the fate of the job's rank `rank`, as rank `key` found it */
} envelope_kind;

enum { BLAME_UNKNOWN = -1, BLAME_SELF = -2 };

/* The start of every packet's head, before the note. Both architectures are little-endian. */
typedef struct envelope {
    uint32_t kind;
    int32_t rank; /* the sender's in the team */
    uint64_t line, tag;
    uint64_t bytes;    /* of the whole message */
    uint64_t key;      /* the sender's name for an offer */
    uint64_t consumed; /* the cost of all the receiver's letters that the sender has taken in */
} envelope;

_Static_assert(sizeof(envelope) + POST_NOTE_BYTES <= LINK_HEAD_BYTES, "a note fits a head");

/* A letter or an offer that no receive has taken yet. */
typedef struct arrival {
    list node;
    envelope outside;
    size_t note_bytes, body_bytes;
    char bytes[]; /* the note, then the body */
} arrival;

typedef enum request_role { ROLE_SEND, ROLE_RECEIVE, ROLE_NOTICE } request_role;

typedef struct request {
    list node;    /* in the one queue that its state belongs to */
    list in_line; /* unless it is a notice */
    request_role role;
    envelope outside;
    line *line;
    batch *follower; /* may be NULL for a notice */
    int rank, peer;  /* in the team and in the job; -1 until a receive from any rank matches */
    char *data;
    size_t bytes, moved;
    const void *note;
    size_t note_bytes;
    receipt *filled;
    void *owned; /* from the pool: a ticket, or a notice's body */
    void *exposure;
    int in_link;   /* packets and pulls that the link has taken */
    bool is_ended; /* and freed once in_link is 0 */
    bool has_failed;

    double asked_at; /* of an inquiry without an answer; else 0 */
    int blamed;
    int blame_distance; /* the ranks that have passed the blame on */
    bool awaits_absentee;
} request;

/* Another rank of the job, or this one. All zero until the first contact. */
typedef struct correspondent {
    int peer;
    transport *link;
    list posted;     /* receives from it that have no message yet */
    list unexpected; /* its arrivals */
    list outbox;     /* sends that have not started, and notices */
    list offered;    /* sends that await its answer */
    list streams;    /* sends that it has accepted */
    list pulls;      /* receives that read its memory */
    list fetching;   /* receives that await its parts or its confirmation */
    list in_busy;    /* among those with an outbox, streams or pulls to work on */
    list in_contacted;

    /* The cost of letters, which bounds what a receiver has to keep. */
    uint64_t spent, credited;    /* ours, and what it has said that it consumed of them */
    uint64_t consumed, reported; /* its own, and what we have told it */

    int in_link;
    bool has_written, is_written_to, has_said_goodbye, is_exiting, is_lost, has_crashed;
    bool is_letter_landing; /* its receive is among those that are fetching */
    bool owes_answer;       /* to an inquiry for no request */
    const char *trouble;    /* a reason to cut it off, once the link may be called again */
    char *why_lost;         /* NULL if there was no memory for it */
    uint64_t awaited_in, inquired_in; /* the last sweeps that found it awaited, and asked it */

    bool is_watched, is_fate_told;
    fate fate;
    int witness; /* of that, as a rank of the job */
    double fate_at;
    double silence, lost_for; /* seconds in which this rank was running */
    double pinged_at;         /* 0 once it has answered */
    knock knock;
    char *activity; /* NULL until it is asked for */
    double activity_at;
} correspondent;

struct line {
    post_office *office;
    uint64_t id;
    line *next_in_table;
    const team *team; /* NULL before it is open and after it is closed */
    list in_lines;    /* among the office's open or dormant ones */
    list requests;
    batch *_Atomic finished;
    batch *last_finished;

    int own_rank;
    uint64_t own_unserved; /* 0 until this rank has left */
    _Atomic uint64_t first_unserved;
    int first_leaver;
    bool *has_left; /* by rank in the job; NULL while none has */
    void *cause;
    size_t cause_bytes;
    int next_polled; /* for receives from any rank, the one to ask next */

    _Atomic uint64_t operation;
    uint64_t roll_operation;
    bool *is_absent; /* by rank in the job, as the roll call for that one found; else NULL */
    unsigned fates_seen;
    casualty casualty; /* as of then */
};

enum { LINE_TABLE = 1024 };

struct post_office {
    pthread_mutex_t lock;
    const job *job;
    transport *near, *far;
    doorbell *bell;
    const kernel_set *kernels;
    pool pool;
    size_t window; /* the cost of letters that may be on their way to one rank */

    correspondent *correspondents; /* by rank in the job */
    list contacted, busy;
    list wildcards;  /* receives from any rank */
    uint64_t serial; /* numbers offers, receives and sweeps */
    int next_sender; /* where a receive from any rank starts to look */
    int in_link;
    bool has_moved, has_trouble;
    atomic_bool has_lacked_memory;
    network_traffic traffic;

    watch_terms watch;
    double watched_at;
    int knocks; /* pending */
    atomic_uint fates_learnt;
    char activity[POST_ACTIVITY_BYTES];
    char why_silent[192];

    line *table[LINE_TABLE];
    list open_lines;
    list dormant_lines; /* closed, or heard of but not open yet; the oldest are forgotten */
    int dormant_count;
};

static inline void office_lock(post_office *self) { pthread_mutex_lock(&self->lock); }

/* office.c */
void office_unlock(post_office *self); /* and ring the bell, if anything has moved */
void office_progress(post_office *self);
correspondent *office_contact(post_office *self, int peer);
void office_give_up(post_office *self, correspondent *other, const char *why);
void office_give_up_for_memory(post_office *self, correspondent *other);
void office_warn_of_shortage(post_office *self); /* without the lock */

/* requests.c */
request *request_begin(line *on, batch *follower, request_role role, int rank);
void request_moved(post_office *office, request *self);
void request_end(post_office *office, request *self, bool has_failed);
void request_leave_link(post_office *office, request *self, bool has_succeeded);
void requests_fail_with(line *on, int peer);
request *request_find(list *queue, uint64_t key);

/* sending.c */
/* Queues a packet of the office's own, with a copy of the body. NULL if it cannot go. */
request *notice_queue(post_office *office, int peer, envelope outside, const void *body,
                      size_t bytes);
void sending_wake(post_office *office, correspondent *other);
void sending_flush(post_office *office);
void sending_hear_answer(post_office *office, correspondent *other, const envelope *outside);

static inline uint64_t letter_cost(size_t bytes) { return bytes + 1024; }

/* receiving.c */
void receiving_hear_message(post_office *office, correspondent *other, const envelope *outside,
                            const packet *arrived);
void receiving_hear_part(post_office *office, correspondent *other, const envelope *outside,
                         const packet *arrived);
void *receiving_find_place(post_office *office, correspondent *other, const envelope *outside,
                           const packet *coming);
void receiving_pull(post_office *office, correspondent *other);
void receiving_end_pull(post_office *office, request *self);
void receiving_drop_unexpected(line *closing);

/* lines.c */
line *line_find(post_office *office, uint64_t id);
void lines_hear_departure(post_office *office, int peer, const envelope *outside,
                          const packet *arrived);
void line_tell_departure(const line *self, int peer);
bool line_is_gone(const line *self, int peer);
void lines_free(post_office *office);

/* watch.c */
void watch_answer_ping(post_office *office, int peer);
void watch_hear_pong(correspondent *other, const packet *arrived);
void watch_hear_obituary(post_office *office, const envelope *outside);
void watch_end(post_office *office);

/* inquiry.c */
void inquiry_answer(post_office *office, int peer, const envelope *outside);
void inquiry_hear_state(post_office *office, int peer, const envelope *outside);

#endif
