/* Why a communicator failed. The message names ranks in the third person, so that it can be passed
 * to every rank as it is. */
#ifndef DDP_ENGINE_FAILURE_H
#define DDP_ENGINE_FAILURE_H

#include "base/status.h"
#include "engine/collective.h"
#include "link/post/post.h"

/* A rank that exits because of a failure is not its cause, but may be the first that is missed. */
#define SECONDS_FOR_NEWS_OF_A_LOSS 0.2

typedef struct failure {
    ddp_status status;
    int32_t rank; /* that caused it, or -1 */
    uint64_t number;
    char operation[32];
    char message[MESSAGE_CAPACITY];
} failure;

/* Starts the message with the operation, such as "allreduce #412: ", if `call` is not NULL.
 * Sends and receives have no number, and give 0. */
void failure_begin(failure *self, ddp_status status, int32_t rank, const collective *call,
                   uint64_t number);

void failure_append(failure *self, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Appends such as "rank 2 (node-b, pid 4711)". */
void failure_append_rank(failure *self, const team *ranks, int32_t rank);

/* Takes over another rank's cause, whose fields are not trusted. False if it is none. */
bool failure_adopt(failure *self, const failure *theirs, const team *ranks);

/* This rank could not go on, for the reason in the thread's message. */
void failure_describe_local(failure *self, ddp_status status, const team *ranks,
                            const collective *call, uint64_t number);

/* A rank that is gone, and how: such as "has exited or was killed". A `how` that ends its
 * sentence has its own advice. */
void failure_describe_loss(failure *self, const team *ranks, const collective *call,
                           uint64_t number, int32_t rank, const char *how, bool has_left_cleanly);

/* The same for one of whose fate the job has learnt. */
void failure_describe_casualty(failure *self, const team *ranks, const collective *call,
                               uint64_t number, const casualty *lost);

/* The first of the ranks that made one and the same call. */
typedef struct witness {
    signature signature;
    int32_t rank, count;
} witness;

void failure_describe_mismatch(failure *self, const team *ranks, const collective *call,
                               uint64_t number, const witness *odd, const char *odd_label,
                               const witness *usual, const char *usual_label);

/* Rank `from` sends this rank another number of bytes than it expects. */
void failure_describe_counts(failure *self, const team *ranks, const collective *call,
                             uint64_t number, int32_t from, size_t sent, size_t expected);

#endif
