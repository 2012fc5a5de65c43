/* One collective, send or receive: its arguments as the library takes them, and what they need to
 * stay valid. */
#ifndef DDP_PYTHON_CALL_H
#define DDP_PYTHON_CALL_H

#include "array.h"
#include "communicator.h"

/* What a buffer holds. */
enum {
    BLOCK = 1,
    BLOCK_PER_RANK = 2,
    ROOT_ONLY = 4, /* other ranks' argument is ignored */
    OR_IN_PLACE = 8
};

enum { REDUCES = 1, COUNTED = 2, SAME_COUNTS = 4, POINT_TO_POINT = 8 };

/* X(name, parameters, array, out, traits, description). methods.c adds the common parameters. */
#define CALL_KINDS(X)                                                                              \
    X(allreduce, "array, op='sum', *, out=None", BLOCK, BLOCK | OR_IN_PLACE, REDUCES,              \
      "Combines all ranks' arrays, in place unless out is given.")                                 \
    X(reduce, "array, op='sum', root=0, *, out=None", BLOCK, BLOCK | OR_IN_PLACE | ROOT_ONLY,      \
      REDUCES, "Combines all ranks' arrays on the root, in place unless out is given.")            \
    X(broadcast, "array, root=0, *, out=None", BLOCK, BLOCK | OR_IN_PLACE, 0,                      \
      "Gives every rank the root's array, in place unless out is given.")                          \
    X(allgather, "array, out, *", BLOCK, BLOCK_PER_RANK, 0,                                        \
      "Fills out with all ranks' arrays, in rank order.")                                          \
    X(reduce_scatter, "array, out, op='sum', *", BLOCK_PER_RANK, BLOCK, REDUCES,                   \
      "Combines block r of all ranks' arrays in rank r's out.")                                    \
    X(gather, "array, out=None, root=0, *", BLOCK, BLOCK_PER_RANK | ROOT_ONLY, 0,                  \
      "Fills the root's out with all ranks' arrays, in rank order.")                               \
    X(scatter, "array, out, root=0, *", BLOCK_PER_RANK | ROOT_ONLY, BLOCK, 0,                      \
      "Copies block r of the root's array to rank r's out. Other ranks may pass None as array.")   \
    X(alltoall, "array, out, *", BLOCK_PER_RANK, BLOCK_PER_RANK, 0,                                \
      "Copies block r of rank s's array to block s of rank r's out.")                              \
    X(allgatherv, "array, out, counts=None, *, offsets=None", BLOCK, BLOCK_PER_RANK,               \
      COUNTED | SAME_COUNTS, "Like allgather, with counts[r] elements from rank r.")               \
    X(reduce_scatterv, "array, out, counts=None, op='sum', *, offsets=None", BLOCK_PER_RANK,       \
      BLOCK, REDUCES | COUNTED | SAME_COUNTS,                                                      \
      "Like reduce_scatter, with counts[r] elements for rank r.")                                  \
    X(gatherv, "array, out=None, counts=None, root=0, *, offsets=None", BLOCK,                     \
      BLOCK_PER_RANK | ROOT_ONLY, COUNTED,                                                         \
      "Like gather, with counts[r] elements from rank r. Only the root needs out and counts.")     \
    X(scatterv, "array, out, counts=None, root=0, *, offsets=None", BLOCK_PER_RANK | ROOT_ONLY,    \
      BLOCK, COUNTED,                                                                              \
      "Like scatter, with counts[r] elements for rank r. Only the root needs array and counts.")   \
    X(alltoallv, "array, out, counts=None, out_counts=None, *, offsets=None, out_offsets=None",    \
      BLOCK_PER_RANK, BLOCK_PER_RANK, COUNTED,                                                     \
      "Like alltoall, with counts[r] elements for rank r and out_counts[r] from it.")              \
    X(barrier, "*", 0, 0, 0, "Completes once every rank has called it.")                           \
    X(send, "array, dest, tag=0, *", BLOCK, 0, POINT_TO_POINT,                                     \
      "Sends the array to rank dest. May wait for the matching recv.")                             \
    X(recv, "out, source=None, tag=None, *, allow_fewer=False", 0, BLOCK, POINT_TO_POINT,          \
      "Fills out with the oldest message from that rank with that tag; None means any.")

typedef enum call_kind {
#define ENUMERATE(name, ...) CALL_##name,
    CALL_KINDS(ENUMERATE)
#undef ENUMERATE
        CALL_KIND_COUNT
} call_kind;

/* Every parameter of any method; null where it is absent or None. */
typedef struct call_arguments {
    PyObject *array, *out, *op, *root, *counts, *offsets, *out_counts, *out_offsets;
    PyObject *dest, *source, *tag, *allow_fewer, *dtype, *timeout, *label, *async_op;
    PyObject *device, *stream;
} call_arguments;

/* `array` or `out`. Counts are of the call's dtype. */
typedef struct call_buffer {
    array held;
    array *blocks; /* if the argument is a list, one for each rank; `held` then holds nothing */
    int32_t block_count;
    size_t count; /* of one block, unless there are counts */
    size_t *counts;
    size_t *offsets;
} call_buffer;

/* Starts zeroed, but for `kind` and `comm`. Must not be moved. */
typedef struct comm_call {
    struct comm_call *next; /* in its group */
    call_kind kind;
    communicator *comm; /* kept alive by whoever holds the call, until call_release */
    call_buffer in, out;
    bool in_place;
    ddp_dtype dtype;
    size_t
        scale; /* elements of `dtype` in one of the caller's: types that it lacks move as bytes */
    ddp_op op;
    int32_t peer; /* the root, dest or source */
    int32_t tag;
    bool allow_fewer;
    ddp_message message;
    placement place;
    ddp_call_options options;
    PyObject *label;
} comm_call;

comm_call *call_new(call_kind kind, communicator *comm);
bool call_is_collective(call_kind kind);

/* Checks and converts the arguments, and holds the arrays. Release after a failure too. */
bool call_read(comm_call *self, const call_arguments *arguments);

/* Hands the call to the library. Needs no GIL. */
ddp_status call_start(comm_call *self, ddp_comm *comm, ddp_work **work);

/* The rest take a list of calls. Releasing lets go of everything but the messages. */
void calls_release(comm_call *first);

/* For calls from call_new, once they are released. */
void calls_free(comm_call *first);

/* After success: the error of a receive that got too few elements, or null. Sets no exception. */
PyObject *calls_shortfall(const comm_call *first);

/* After success: a Message for one receive, and a tuple with one for each. */
PyObject *call_message(const comm_call *self);
PyObject *calls_messages(const comm_call *first);

#endif
