/* Loading UCX, once for the process, and undoing what that does to the host. */
#ifndef DDP_LINK_UCX_LIBRARY_H
#define DDP_LINK_UCX_LIBRARY_H

#include "ddp_abi.h"
#include "link/ucx/ucx_api.h"

#define UCX_LIBRARY_NAME "libucp.so.0"

/* Versions are major * 100 + minor. */
enum { UCX_OLDEST_VERSION = 113 };

/* Valid after the first success of ucx_load. */
extern ucx_functions ucx;
extern unsigned ucx_version;

/* `setting` is LIBDDP_UCX_LIBRARY. */
ddp_status ucx_load(const char *setting);

#endif
