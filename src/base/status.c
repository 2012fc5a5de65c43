#include "base/status.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

static _Thread_local char message[MESSAGE_CAPACITY];

static const char *const names[] = {
    [DDP_OK] = "DDP_OK",
    [DDP_PENDING] = "DDP_PENDING",
    [DDP_CANCELLED] = "DDP_CANCELLED",
    [DDP_ERROR_ARGUMENT] = "DDP_ERROR_ARGUMENT",
    [DDP_ERROR_STATE] = "DDP_ERROR_STATE",
    [DDP_ERROR_SETTING] = "DDP_ERROR_SETTING",
    [DDP_ERROR_UNSUPPORTED] = "DDP_ERROR_UNSUPPORTED",
    [DDP_ERROR_RESOURCE] = "DDP_ERROR_RESOURCE",
    [DDP_ERROR_SYSTEM] = "DDP_ERROR_SYSTEM",
    [DDP_ERROR_TIMEOUT] = "DDP_ERROR_TIMEOUT",
    [DDP_ERROR_PEER_LOST] = "DDP_ERROR_PEER_LOST",
    [DDP_ERROR_MISMATCH] = "DDP_ERROR_MISMATCH",
    [DDP_ERROR_INTERRUPTED] = "DDP_ERROR_INTERRUPTED",
    [DDP_ERROR_ABORTED] = "DDP_ERROR_ABORTED",
    [DDP_ERROR_FORKED] = "DDP_ERROR_FORKED",
    [DDP_ERROR_EXCLUDED] = "DDP_ERROR_EXCLUDED",
    [DDP_ERROR_NOT_FINITE] = "DDP_ERROR_NOT_FINITE",
    [DDP_ERROR_DEVICE] = "DDP_ERROR_DEVICE",
};

const char *status_name(ddp_status status) {
    if (status < 0 || (size_t)status >= sizeof names / sizeof *names) return "unknown status";
    return names[status];
}

const char *status_message(void) { return message; }

static void format_message(const char *format, va_list arguments) {
    char next[MESSAGE_CAPACITY];
    vsnprintf(next, sizeof next, format, arguments);
    text_copy(message, sizeof message, next);
}

void status_set_message(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    format_message(format, arguments);
    va_end(arguments);
}

static const char *limit_remedy(int error) {
    switch (error) {
    case ENOMEM:
    case ENOSPC:
        return "Free some memory, or raise the limit (ulimit -v, or the container's).";
    case EMFILE:
    case ENFILE:
    case ETOOMANYREFS:
        return "Raise the limit on open files (ulimit -n).";
    case EFBIG:
        return "Raise the limit on file size (ulimit -f), which also caps shared memory.";
    case EAGAIN:
        return "Raise the limit on processes (ulimit -u) or on address space (ulimit -v).";
    default:
        return NULL;
    }
}

int status_set_errno_message(int error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    format_message(format, arguments);
    va_end(arguments);

    const char *remedy = limit_remedy(error);
    errno = error;
    text_append(message, sizeof message, ": %m.");
    if (remedy) text_append(message, sizeof message, " %s", remedy);
    return remedy != NULL;
}
