/* The shared-memory handshake, for SPIN. The names are those of src/engine/shm and doorbell.h.
 *
 * RANKS ranks run OPERATIONS allreduces. Number LARGE has CHUNKS chunks, which each rank keeps in
 * shared memory or passes through its ring. The others travel inside the slots. One
 * rank may give up, or be killed, around any meeting. The checks:
 *
 *   - An operation that reports success has the right result.
 *   - No rank writes to a buffer that its owner has been given back.
 *   - No operation fails unless a rank has given up or died before completing it.
 *   - No rank waits for ever, although here only a death ends a sleep without a ring.
 *
 * Memory is sequentially consistent, as the code's atomics are. A cell holds what its data means.
 * Each FLAW_ macro breaks one rule of the protocol, and must make a check fail. */

#define VICTIM 1 /* the one rank that may fail by itself */

#define GARBAGE 0
#define INPUT(chunk) (1 + 2 * (chunk))
#define RESULT(chunk) (2 + 2 * (chunk))

#ifdef FLAW_ONE_SLOT
#define SLOT 0
#else
#define SLOT (operation & 1)
#endif
#ifdef FLAW_RING_OF_ONE_CHUNK
#define HALF(chunk) 0
#else
#define HALF(chunk) ((chunk) & 1)
#endif

/* In a rank's file: one slice of a chunk of its shared buffer, or else of its ring. */
#define CELL(rank, chunk, slice) \
    box[rank].cell[(box[rank].is_shared -> (chunk) : HALF(chunk)) * RANKS + (slice)]

#define HAS_ARRIVED(rank) \
    (chunk > 0 -> box[rank].round >= chunk : box[rank].number[SLOT] == operation)
#define HAS_DEPARTED(rank) (box[rank].first_unserved != 0 && box[rank].first_unserved <= operation)

typedef mailbox {
    byte number[2], payload[2];
    byte round, first_unserved;
    byte cell[CHUNKS * RANKS];
    bool is_shared;
    bool is_asleep, is_rung; /* the doorbell: is_rung stands for rings != ticket */
    bool is_with_user;       /* the file's cells are the user's to read and write */
    bool has_exited;
    byte completed;
}

mailbox box[RANKS];
bool has_struck;

/* A step for each rank, between which the others may run. */
#define EACH_RANK(step) \
    do :: atomic { i < RANKS -> step; i++ } :: atomic { else -> i = 0; break } od

inline may_fail() {
    if
    :: me == VICTIM -> has_struck = true; goto give_up
    :: me == VICTIM -> has_struck = true; goto exit
    :: true
    fi
}

inline fill(value) {
    for (i : 0 .. CHUNKS * RANKS - 1) { box[me].cell[i] = value }
    i = 0
}

/* A scan of words that only ever change one way is as good as a look at all of them at once. */
#define AT_ONCE(step) atomic { for (i : 0 .. RANKS - 1) { step }; i = 0 }
#define IF_ALL_HAVE_ARRIVED(label) \
    atomic { \
        do :: i < RANKS && HAS_ARRIVED(i) -> i++ :: else -> break od; \
        if :: i == RANKS -> i = 0; goto label :: else -> i = 0 fi \
    }

inline fail_if_any_has_departed() {
    AT_ONCE(if :: HAS_DEPARTED(i) -> goto failed :: else fi)
}

inline ring_bells() {
    AT_ONCE(box[i].is_rung = box[i].is_rung || box[i].is_asleep)
}

inline look() {
    IF_ALL_HAVE_ARRIVED(met);
    fail_if_any_has_departed()
}

inline stage(c) {
    for (i : 0 .. RANKS - 1) {
        if :: !box[me].is_shared && (c) < CHUNKS -> CELL(me, c, i) = INPUT(c) :: else fi
    }
    i = 0
}

inline unstage(c) {
    for (i : 0 .. RANKS - 1) { is_wrong = is_wrong || CELL(me, c, i) != RESULT(c) }
    i = 0
}

inline reduce_own_slice() {
    EACH_RANK(is_spoilt = is_spoilt || CELL(i, chunk, me) != INPUT(chunk));
    EACH_RANK(assert(!box[i].is_with_user);
              CELL(i, chunk, me) = (is_spoilt -> GARBAGE : RESULT(chunk)))
}

inline leave() {
    box[me].first_unserved = operation;
#ifndef FLAW_SILENT_LEAVE
    ring_bells()
#endif
}

/* The user gets a private copy, and the file's pages are punched out. */
inline abandon() {
    atomic {
#ifdef FLAW_NO_DETACH
        box[me].is_with_user = true;
#endif
        fill(GARBAGE)
    }
}

inline arm() { atomic { box[me].is_asleep = true; box[me].is_rung = false } }
inline disarm() { box[me].is_asleep = false; box[me].is_rung = false }
inline forget() { disarm(); i = 0; chunk = 0; is_wrong = false; is_spoilt = false }

proctype rank(byte me) {
    byte operation = 1, chunk, i;
    bool is_wrong, is_spoilt;

start:
    atomic {
        may_fail();
        if
        :: operation == LARGE ->
            if /* with more ranks, one mixture keeps the states few */
            :: RANKS == 2 || me == 0 -> box[me].is_shared = true; fill(INPUT(i / RANKS))
            :: RANKS == 2 || me != 0 -> stage(0)
            fi
        :: else -> box[me].payload[SLOT] = operation
        fi
    }
    box[me].number[SLOT] = operation;

arrived:
    atomic { may_fail() }
    IF_ALL_HAVE_ARRIVED(last);
    goto blocked;
last:
    ring_bells();
    goto met;

blocked:
#ifdef FLAW_LOOK_BEFORE_ARMING
    look();
    arm();
#else
    arm();
    look();
#endif
    if
    :: box[me].is_rung -> goto blocked
    :: box[VICTIM].has_exited -> /* diagnose_blocked, at a tick */
#ifndef FLAW_NO_SECOND_LOOK
        look();
#endif
        goto failed
    fi;

met:
    atomic { disarm(); may_fail() }
    if
    :: operation == LARGE ->
        if :: chunk < CHUNKS -> reduce_own_slice() :: else fi;
        atomic { /* these two use the same half of the ring */
            is_spoilt = false;
            may_fail();
            if :: chunk > 0 -> unstage(chunk - 1) :: else fi;
            stage(chunk + 1)
        }
        if
        :: atomic { chunk < CHUNKS -> chunk++; box[me].round = chunk; goto arrived }
        :: else
        fi
    :: else -> EACH_RANK(is_wrong = is_wrong || box[i].payload[SLOT] != operation)
    fi;

#ifndef FLAW_NO_LAST_CHECK
    fail_if_any_has_departed();
#endif
    atomic {
        assert(!is_wrong);
        if :: operation == LARGE -> box[me].is_with_user = true; fill(GARBAGE) :: else fi;
        box[me].completed = operation;
        operation++;
        chunk = 0;
        if
        :: operation <= OPERATIONS -> goto start
        :: operation > OPERATIONS && me == VICTIM -> goto exit /* without destroy */
        :: operation > OPERATIONS -> goto give_up              /* destroy */
        fi
    }

failed:
    atomic { assert(has_struck && box[VICTIM].completed < operation); forget() }
give_up:
#ifdef FLAW_ABANDON_BEFORE_LEAVING
    abandon();
    leave();
#else
    leave();
    abandon();
#endif
    goto gone;

exit:
    atomic { box[me].has_exited = true; forget() }
gone:
    atomic { operation = 0; forget() }
}

init {
    byte each;
    atomic {
        for (each : 0 .. RANKS - 1) { run rank(each) }
    }
}
