#include "fork.h"

#include <pthread.h>

#include "courier.h"
#include "gate.h"

unsigned fork_generation;

static void reset_in_child(void) {
    fork_generation++;
    gate_reset_in_child();
    courier_reset_in_child();
}

bool fork_init(void) {
    if (pthread_atfork(NULL, NULL, reset_in_child) == 0) return true;
    PyErr_NoMemory();
    return false;
}
