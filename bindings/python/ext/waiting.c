#include "waiting.h"

#include "errors.h"
#include "gate.h"

static _Thread_local waiting *current;
static _Thread_local bool in_signal_handler;

void waiting_begin(waiting *call) {
    *call = (waiting){.outer = current};
    current = call;
    call->thread = PyEval_SaveThread();
}

bool waiting_end(waiting *call, ddp_status status) {
    PyEval_RestoreThread(call->thread);
    current = call->outer;
    return !call->raised && error_check(status);
}

bool waiting_suspend(void) {
    if (current->raised || gate_is_closed()) return false;
    PyEval_RestoreThread(current->thread);
    return true;
}

bool waiting_resume(void) {
    current->raised = PyErr_Occurred() != NULL;
    current->thread = PyEval_SaveThread();
    return !current->raised;
}

int32_t waiting_poll_signals(void *unused) {
    (void)unused;
    if (!current || current->defers_signals) return 0;
    if (callback_must_stop_waiting() || !waiting_suspend()) return 1;
    in_signal_handler = true;
    (void)PyErr_CheckSignals();
    in_signal_handler = false;
    return !waiting_resume();
}

bool waiting_is_in_signal_handler(void) { return in_signal_handler; }

bool waiting_check_not_in_signal_handler(void) {
    return !in_signal_handler ||
           error_fail(DDP_ERROR_STATE,
                      "This signal handler interrupted a blocking libddp call, so it may only call "
                      "close(), abort() or request_stop(). Set a flag here and act on it after "
                      "that call.");
}
