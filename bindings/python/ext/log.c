#include "log.h"

#include "courier.h"
#include "library.h"

typedef struct log_entry {
    ddp_log_level level;
    char message[];
} log_entry;

static PyObject *emit;

static void deliver(void *argument) {
    log_entry *entry = argument;
    PyObject *result = PyObject_CallFunction(emit, "NN", text_from_library(entry->message),
                                             PyBool_FromLong(entry->level == DDP_LOG_WARNING));
    if (!result) PyErr_WriteUnraisable(emit);
    Py_XDECREF(result);
    free(entry);
}

/* The library may hold a lock here that a thread with the GIL wants, so the GIL is off limits. */
static void enqueue(void *unused, ddp_log_level level, const char *message) {
    (void)unused;
    size_t bytes = strlen(message) + 1;
    log_entry *entry = malloc(sizeof *entry + bytes);
    if (!entry) return;
    entry->level = level;
    memcpy(entry->message, message, bytes);
    if (!courier_post(deliver, entry)) free(entry);
}

bool log_start(void) {
    emit = import_from("libddp._log", "emit");
    if (emit) lib.ddp_set_log_callback(enqueue, NULL);
    return emit != NULL;
}

void log_stop(void) { lib.ddp_set_log_callback(NULL, NULL); }
