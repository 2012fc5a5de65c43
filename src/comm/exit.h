/* A process that calls exit without destroying its communicators has not crashed, and says so. */
#ifndef DDP_COMM_EXIT_H
#define DDP_COMM_EXIT_H

#include "comm/types.h"

/* For a context with a post office, and until that is destroyed. Gives it its serial number. */
void exit_guard(context *guarded);

/* Does nothing to a context that is not guarded. */
void exit_unguard(context *guarded);

#endif
