/* What a worker and a server say to each other. A connection starts with a join's greeting and
 * handshake (control/handshake.h), which a WELCOME with the server's pid ends. Frames follow, each
 * a head and a body. Both architectures are little-endian.
 *
 *     worker                              server
 *     DOOR       ------->   <-------      DONE      to a server with a name, for other hosts
 *     PLAN       ------->   <-------      DONE      once: the slices that this server has
 *     PUSH       ------->   <-------      SUM       once every source has pushed the slice
 *     UPDATE     ------->   <-------      PARAMETER for each slice, then DONE
 *     LOAD       ------->   <-------      DONE
 *     GATHER     ------->   <-------      STATE
 *     MEET       ------->   <-------      DONE      once all have; after PARAMETERs, if asked
 *     PING       ------->   <-------      PONG
 *     STEP, STOP, GOODBYE ------->
 *                           <-------      STOP, DEPARTURE, FAILURE
 *
 * A source is a worker, or in BytePS a host, whose ranks take turns to push its slices. */
#ifndef DDP_TRAIN_SERVER_PROTOCOL_H
#define DDP_TRAIN_SERVER_PROTOCOL_H

#include "base/dtype.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "control/ip.h"
#include "train/piece.h"

/* The job in a greeting to a server, whose nonce names the set. */
#define SERVER_JOB UINT64_C(0x7265767265736464)

/* Small enough to be summed in the cache, and to keep all links busy at once. */
#define SLICE_BYTES (32 * KIB)
#define LONGEST_BODY (1024 * MIB)

typedef enum frame_kind {
    FRAME_DOOR = 1,  /* the body is a door_request; DONE's index is the port */
    FRAME_PLAN,      /* from source `index`; the body is a set_plan, then its slice_plans */
    FRAME_PUSH,      /* of slice `index`; with a multiplier of 0 it has no body */
    FRAME_SUM,       /* its body is the sum, unless that is zero or the server keeps it */
    FRAME_STEP,      /* this worker has ended `number` steps since the last meeting */
    FRAME_UPDATE,    /* of step `number`; the body is an update_order, its groups, and a group by
                        tensor */
    FRAME_PARAMETER, /* of slice `index` */
    FRAME_LOAD,      /* the `number`th for slice `index`; the body has the arrays of the flags */
    FRAME_GATHER,    /* asks for the arrays of the flags */
    FRAME_STATE,
    FRAME_MEET,
    FRAME_DONE,
    FRAME_PING,
    FRAME_PONG,    /* `index` is the awaited source or -1, for `slice`; `number` counts progress */
    FRAME_STOP,    /* worker `index` asks all to stop */
    FRAME_GOODBYE, /* without this, a worker whose connection ends is lost */
    FRAME_DEPARTURE, /* of worker `index` */
    FRAME_FAILURE,   /* `index` is a status, and the body completes a sentence about the server */
} frame_kind;

/* The lowest bits stand for the piece_arrays, and a body has its arrays in the order of the bits.
 */
enum {
    FLAGS_OF_STATE = (1 << PIECE_ARRAYS) - 1,
    FLAG_PARAMETER = 1 << PIECE_ARRAYS,  /* in LOAD and MEET */
    FLAG_NOT_FINITE = 2 << PIECE_ARRAYS, /* in SUM */
    FLAG_LOST = 4 << PIECE_ARRAYS,       /* in DEPARTURE */
};

/* The number of a LOAD that gives a server the parameter to start with. */
enum { FIRST_LOAD = 1 };

typedef struct frame {
    uint16_t kind, flags;
    int32_t index;
    uint64_t bytes; /* of the body */
    union {
        struct {
            uint64_t number;
            union {
                int64_t updates; /* in LOAD and STATE */
                int64_t slice;   /* in PONG */
            };
        };
        double multiplier; /* in PUSH */
        struct {
            double sum_of_squares, max_abs; /* in SUM */
        };
    };
} frame;

typedef struct door_request {
    ip_address ip;
    port_range ports;
} door_request;

/* The same from all workers. */
typedef struct set_plan {
    int32_t source_count, tensor_count, slice_count;
    int32_t staleness, holds_parameters;
} set_plan;

typedef struct slice_plan {
    int32_t tensor; /* for a parameter server, whose slices lie within one */
    ddp_dtype dtype;
    uint32_t bytes;
} slice_plan;

typedef struct update_order {
    gradient_treatment treatment, half_treatment; /* the second for float16 */
    uint64_t group_count;
} update_order;

static inline size_t slice_count_of(const slice_plan *planned) {
    return planned->bytes / size_max(dtype_size(planned->dtype), 1);
}

/* Of one of its state's arrays. */
static inline size_t slice_array_bytes(const slice_plan *planned) {
    return slice_count_of(planned) * dtype_size(state_dtype(planned->dtype));
}

static inline size_t slice_body_bytes(const slice_plan *planned, unsigned flags) {
    return (size_t)__builtin_popcount(flags & FLAGS_OF_STATE) * slice_array_bytes(planned) +
           (flags & FLAG_PARAMETER ? planned->bytes : 0);
}

/* Where such a body has the array, or NULL if it has not. */
static inline char *slice_find_array(const slice_plan *planned, unsigned flags, char *body,
                                     unsigned flag) {
    return flags & flag ? body + slice_body_bytes(planned, flags & (flag - 1)) : NULL;
}

#endif
