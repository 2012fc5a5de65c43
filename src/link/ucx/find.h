/* Which copy of UCX to load. Nothing here runs its code. */
#ifndef DDP_LINK_UCX_FIND_H
#define DDP_LINK_UCX_FIND_H

#include <limits.h>
#include <stdbool.h>

/* Sets `path` to what dlopen needs for the library `name`: the setting if that is not empty, else
 * the process's copy, the system's, or that of a wheel beside libddp's own. */
bool ucx_find(const char *setting, const char *name, char path[PATH_MAX]);

/* The handle of a library that the process holds, or NULL. Takes no reference. */
void *ucx_find_held(const char *path);

#endif
