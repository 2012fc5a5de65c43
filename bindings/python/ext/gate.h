/* The way from the library's threads into Python. A thread that asks for the GIL while the
 * interpreter is being torn down is killed or hangs, so the gate is closed before that. */
#ifndef DDP_PYTHON_GATE_H
#define DDP_PYTHON_GATE_H

#include "common.h"

/* These need no GIL. After a true gate_enter the thread may take the GIL until gate_leave. */
bool gate_enter(void);
void gate_leave(void);
bool gate_is_closed(void);

/* For a callback from the library: the gate and the GIL. After false, leave Python alone. */
bool callback_begin(PyGILState_STATE *state);
void callback_end(PyGILState_STATE state);
bool callback_is_running_here(void);

/* From now on a callback's calls do not wait for other ranks. Asking needs no GIL. */
void gate_end_callback_waits(void);
bool callback_must_stop_waiting(void);

/* Returns once no thread is inside. */
void gate_close(void);

void gate_reset_in_child(void);

/* Lets other threads run for a moment. */
void pause_without_gil(void);

#endif
