/* The deadline, the one warning and the interruption that all waits of a join share. */
#ifndef DDP_CONTROL_WAITER_H
#define DDP_CONTROL_WAITER_H

#include <poll.h>
#include <stdbool.h>

#include "base/settings.h"
#include "ddp_abi.h"

typedef struct waiter {
    double started;
    double timeout;
    double deadline;
    double warn_at; /* infinite once the warning is written */
    double ask_at;  /* when the "interrupted" callback is next due */
    ddp_interrupted_fn interrupted;
    void *interrupted_user;
} waiter;

waiter waiter_start(const ddp_comm_options *options, const settings *config);

/* After progress: the whole timeout is available again. */
void waiter_renew(waiter *wait);

bool waiter_expired(const waiter *wait);
bool waiter_warning_due(const waiter *wait);

/* Writes the warning, if it is due. `awaited` is such as "ranks 2-3". */
void waiter_warn(waiter *wait, const char *awaited);

/* Sleeps until a descriptor is ready, for no longer than `seconds` or a tick, and sets every
 * revents. Fails if the host interrupts; the deadline is for the caller to check. */
ddp_status waiter_poll(waiter *wait, struct pollfd *watched, size_t count, double seconds);

/* Seconds to leave between two tries of something that has no descriptor to wait on. */
double waiter_interval(const waiter *wait, double most);

/* Sleeps between two such tries. */
ddp_status waiter_pause(waiter *wait);

#endif
