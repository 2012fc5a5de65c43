#include "base/log.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/status.h"

static pthread_rwlock_t sink_lock = PTHREAD_RWLOCK_INITIALIZER;
static ddp_log_fn sink;
static void *sink_user;
static atomic_int most_detail = DDP_LOG_WARNING;

void log_set_callback(ddp_log_fn callback, void *user) {
    pthread_rwlock_wrlock(&sink_lock);
    sink = callback;
    sink_user = user;
    pthread_rwlock_unlock(&sink_lock);
}

void log_set_level(ddp_log_level level) { atomic_store(&most_detail, level); }

bool log_is_enabled(ddp_log_level level) { return level <= atomic_load(&most_detail); }

void log_write(ddp_log_level level, const char *format, ...) {
    if (!log_is_enabled(level)) return;
    char message[MESSAGE_CAPACITY];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    pthread_rwlock_rdlock(&sink_lock);
    if (sink) {
        sink(sink_user, level, message);
    } else {
        fprintf(stderr, "libddp %s: %s\n", level == DDP_LOG_WARNING ? "warning" : "debug", message);
    }
    pthread_rwlock_unlock(&sink_lock);
}

/* Another thread of the parent may have been logging. */
static void reset_in_child(void) { pthread_rwlock_init(&sink_lock, NULL); }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, reset_in_child);
}
