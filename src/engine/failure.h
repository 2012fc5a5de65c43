/* Why a communicator failed. The message names ranks in the third person, so that it can be passed
 * to every rank as it is. */
#ifndef DDP_ENGINE_FAILURE_H
#define DDP_ENGINE_FAILURE_H

#include "base/status.h"
#include "control/join.h"
#include "engine/collective.h"

typedef struct failure {
    ddp_status status;
    int32_t rank; /* that caused it, or -1 */
    uint64_t number;
    char operation[32];
    char message[MESSAGE_CAPACITY];
} failure;

/* Starts the message with the operation, such as "allreduce #412: ", if `call` is not NULL. */
void failure_begin(failure *self, ddp_status status, int32_t rank, const collective *call,
                   uint64_t number);

void failure_append(failure *self, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Appends such as "rank 2 (node-b, pid 4711)". */
void failure_append_rank(failure *self, const job *joined, int32_t rank);

#endif
