/* Runs jobs in order, with the GIL, on a thread that exists only while there are any. It serves
 * code that may not take the GIL (the log) or may not call the library (signal handlers, hooks). */
#ifndef DDP_PYTHON_COURIER_H
#define DDP_PYTHON_COURIER_H

#include "common.h"

typedef void (*courier_fn)(void *argument);

/* Needs no GIL and never waits for it. Without memory for the job, returns false. */
bool courier_post(courier_fn run, void *argument);

/* Runs a job at once, unless this thread is a signal handler inside a wait. */
void courier_run_outside_waits(courier_fn run, void *argument);

/* Likewise, but for a job that waits for callbacks, and so cannot run in one either. */
void courier_run_outside_callbacks(courier_fn run, void *argument);

/* Runs the jobs that are still queued, on this thread. */
void courier_drain(void);

void courier_reset_in_child(void);

#endif
