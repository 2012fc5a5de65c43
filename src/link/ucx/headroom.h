/* UCX aborts the process if it cannot start its thread, and stalls if it cannot get a socket or a
 * buffer. So room is checked before it starts, and its complaints are watched afterwards. */
#ifndef DDP_LINK_UCX_HEADROOM_H
#define DDP_LINK_UCX_HEADROOM_H

#include "ddp_abi.h"

/* Fails, and names the limit, unless descriptors, address space and a thread are to be had. */
ddp_status ucx_check_headroom(void);

/* EMFILE or ENOMEM if a message of UCX's says that it ran out of those, or else 0. */
int ucx_shortage_in(const char *message);

/* While UCX complains of a shortage in that message, and before it acts on it. */
void ucx_prepare_for_shortage(const char *message);

#endif
