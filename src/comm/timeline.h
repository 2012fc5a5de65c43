/* Gets the history out of the process: as a timeline, and into the log after a failure. */
#ifndef DDP_COMM_TIMELINE_H
#define DDP_COMM_TIMELINE_H

#include "comm/types.h"

/* In the Trace Event format, which Perfetto opens. */
ddp_status timeline_write(context *owner, const char *path);

/* Writes to the folder that LIBDDP_TIMELINE names, if any. A failure is only a warning. */
void timeline_save(context *owner);

/* Once for each failure of a communicator. Lets go of the lock meanwhile. */
void timeline_report_failure_locked(context *owner);

#endif
