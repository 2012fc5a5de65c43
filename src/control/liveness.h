/* Whether a rank on this host still lives, shown by a record lock on its memory file.
 *
 * The kernel drops such a lock at exit or exec, and a forked child does not inherit it, so loader
 * workers cannot keep a dead rank looking alive. It needs no pidfd and no common pid namespace. */
#ifndef DDP_CONTROL_LIVENESS_H
#define DDP_CONTROL_LIVENESS_H

#include <stdbool.h>

#include "ddp_abi.h"

/* The lock lasts until this process closes any descriptor of the file. */
ddp_status liveness_announce(int memory_fd);

/* For another process's file: a process does not see its own locks. */
bool liveness_has_exited(int memory_fd);

#endif
