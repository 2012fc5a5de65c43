/* Rank 0's verdict on a greeting. Each failure's message is fit to be sent to any rank. */
#ifndef DDP_CONTROL_ADMISSION_H
#define DDP_CONTROL_ADMISSION_H

#include "control/meeting.h"

/* Fails if the sender is of another job. That failure is the sender's alone. */
ddp_status admission_check_job(const meeting *plan, const greeting *hello, bool is_local);

/* Fails if the sender cannot be in one communicator with rank 0. That ends the join for all. */
ddp_status admission_check_fit(const meeting *plan, const greeting *hello);

/* For two processes that claim one rank. Nothing shows which is right, so the join ends. */
ddp_status admission_fail_duplicate(const meeting *plan, const greeting *first,
                                    const greeting *second);

#endif
