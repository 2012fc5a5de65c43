#include "gate.h"

#include <stdatomic.h>
#include <time.h>

static atomic_bool closed;
static atomic_bool callback_waits_ended;
static atomic_int entries;
static _Thread_local int own_entries;
static _Thread_local int own_callbacks;

bool gate_enter(void) {
    atomic_fetch_add(&entries, 1);
    own_entries++;
    if (!atomic_load(&closed)) return true;
    gate_leave();
    return false;
}

void gate_leave(void) {
    own_entries--;
    atomic_fetch_sub(&entries, 1);
}

bool gate_is_closed(void) { return atomic_load(&closed); }

bool callback_begin(PyGILState_STATE *state) {
    if (!gate_enter()) return false;
    *state = PyGILState_Ensure();
    own_callbacks++;
    return true;
}

void callback_end(PyGILState_STATE state) {
    /* Releasing drops the thread's locals, whose finalizers still run inside the callback. */
    PyGILState_Release(state);
    own_callbacks--;
    gate_leave();
}

bool callback_is_running_here(void) { return own_callbacks > 0; }

void gate_end_callback_waits(void) { atomic_store(&callback_waits_ended, true); }

bool callback_must_stop_waiting(void) {
    return callback_is_running_here() && atomic_load(&callback_waits_ended);
}

void gate_close(void) {
    atomic_store(&closed, true);
    while (atomic_load(&entries) > own_entries) pause_without_gil();
}

void gate_reset_in_child(void) { atomic_store(&entries, own_entries); }

void pause_without_gil(void) {
    PyThreadState *thread = PyEval_SaveThread();
    nanosleep(&(struct timespec){.tv_nsec = 500000}, NULL);
    PyEval_RestoreThread(thread);
}
