/* The process's log. Call it with no lock held: the host's callback may take locks of its own. */
#ifndef DDP_BASE_LOG_H
#define DDP_BASE_LOG_H

#include <stdbool.h>

#include "ddp_abi.h"

void log_set_callback(ddp_log_fn callback, void *user);

/* The most detailed level that is written; 0 for none. */
void log_set_level(ddp_log_level level);

bool log_is_enabled(ddp_log_level level);
void log_write(ddp_log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
