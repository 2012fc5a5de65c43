/* Statuses, and the calling thread's message for ddp_last_error. */
#ifndef DDP_BASE_STATUS_H
#define DDP_BASE_STATUS_H

#include "ddp_abi.h"

enum { MESSAGE_CAPACITY = 1024 };

const char *status_name(ddp_status status);
const char *status_message(void);

/* Sets the thread's message. The arguments may include the current one. */
void status_set_message(const char *format, ...) __attribute__((cold, format(printf, 1, 2)));

/* Sets the message and yields the status: `return status_fail(DDP_ERROR_STATE, "...")`. A macro,
 * so that compilers and analysers see which status comes back. */
#define status_fail(status, ...) (status_set_message(__VA_ARGS__), (ddp_status)(status))

/* Sets the message, followed by errno's text and, where a limit ran out, the limit to raise. True
 * in that case. */
int status_set_errno_message(int error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#define status_fail_errno(error, ...)                                                              \
    (status_set_errno_message(error, __VA_ARGS__) ? (ddp_status)DDP_ERROR_RESOURCE                 \
                                                  : (ddp_status)DDP_ERROR_SYSTEM)

#endif
