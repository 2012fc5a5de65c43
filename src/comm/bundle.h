/* The submitted calls of a group. Small collectives that are alike are packed into one. */
#ifndef DDP_COMM_BUNDLE_H
#define DDP_COMM_BUNDLE_H

#include "comm/types.h"

typedef struct bundle bundle;

/* Gets all the memory that the calls will need. */
ddp_status bundle_create_locked(ddp_comm *comm, const submission *calls, size_t count,
                                bundle **created);

/* For one that is not submitted. */
void bundle_drop_locked(bundle *self);

/* Starts the same calls, and takes over their storage. After the last, the bundle completes
 * `outcome` and frees itself. */
void bundle_submit_locked(bundle *self, const submission *calls, size_t count, ddp_work *outcome);

#endif
