/* Says which ranks are late, and what they are doing instead. For the thread that drives. */
#ifndef DDP_COMM_LATENESS_H
#define DDP_COMM_LATENESS_H

#include "comm/types.h"

/* The ranks need time to answer, so they are asked from this long before a warning or a timeout. */
#define LATENESS_NOTICE 0.5

/* Asks the ranks, and appends what they have said, such as " Ranks 1-2: in barrier #3." */
void lateness_append_activities(failure *cause, const ddp_comm *comm, const bool *is_late);

/* Logs the message so far, with how long this rank has waited and will wait. */
void lateness_warn(failure *cause, const ddp_comm *comm, const bool *is_late, double timeout);

/* At each tick. */
void lateness_note_tick_locked(context *self);

/* Ranks that gave up on this one may be gone before it hears why. So a loss says if this rank has
 * just been stopped for a good part of the timeout. */
void lateness_append_own_pause_locked(failure *loss, const ddp_comm *comm);

#endif
