/* UCX's messages, on their way to our log. UCX writes them under locks, where the host's callback
 * must not run, so they wait here. Thread-safe. */
#ifndef DDP_LINK_UCX_UCX_LOG_H
#define DDP_LINK_UCX_UCX_LOG_H

#include "ddp_abi.h"
#include "link/ucx/ucx_api.h"

/* Unless the user has said where UCX logs, or how much. */
void ucx_log_take_over(const ucx_functions *functions);

bool ucx_log_is_pending(void);

/* EMFILE or ENOMEM if UCX has complained of that since `*seen` was last passed here, or else 0. */
int ucx_log_find_shortage(unsigned *seen);

/* Appends the waiting messages to an error's text. */
void ucx_log_append_to(char *text, size_t capacity);

/* Writes and forgets them. Call it with no lock held. */
void ucx_log_flush(ddp_log_level level);

#endif
