#include "link/ucx/ucx_log.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/text.h"
#include "link/ucx/headroom.h"

enum { MOST_LINES = 16, LINE_CAPACITY = 320 };

typedef struct {
    int count, dropped;
    int shortage;
    char lines[MOST_LINES][LINE_CAPACITY];
} backlog;

static pthread_mutex_t backlog_lock = PTHREAD_MUTEX_INITIALIZER;
static backlog waiting;
static unsigned shortages;
static int last_shortage;

static void lock(void) { pthread_mutex_lock(&backlog_lock); }
static void unlock(void) { pthread_mutex_unlock(&backlog_lock); }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, unlock); }

static unsigned keep(const char *file, unsigned line, const char *function, unsigned level,
                     const struct ucs_log_component_config *component, const char *format,
                     va_list arguments) {
    (void)file, (void)line, (void)function, (void)component;
    if (level == UCX_LOG_FATAL) return UCX_LOG_CONTINUE; /* nobody would be left to flush it */
    char text[LINE_CAPACITY];
    vsnprintf(text, sizeof text, format, arguments);
    int shortage = ucx_shortage_in(text);
    if (shortage) ucx_prepare_for_shortage(text);
    lock();
    shortages += shortage != 0;
    if (shortage) last_shortage = waiting.shortage = shortage;
    if (waiting.count < MOST_LINES) {
        text_copy(waiting.lines[waiting.count++], LINE_CAPACITY, text);
    } else {
        waiting.dropped++;
    }
    unlock();
    return UCX_LOG_STOP;
}

void ucx_log_take_over(const ucx_functions *functions) {
    if (!getenv("UCX_LOG_LEVEL") && !getenv("UCX_LOG_FILE")) functions->ucs_log_push_handler(keep);
}

bool ucx_log_is_pending(void) {
    lock();
    bool is_pending = waiting.count > 0;
    unlock();
    return is_pending;
}

int ucx_log_find_shortage(unsigned *seen) {
    lock();
    int shortage = *seen == shortages ? 0 : last_shortage;
    *seen = shortages;
    unlock();
    return shortage;
}

void ucx_log_append_to(char *text, size_t capacity) {
    lock();
    for (int i = 0; i < waiting.count; i++) text_append(text, capacity, "; %s", waiting.lines[i]);
    unlock();
}

void ucx_log_flush(ddp_log_level level) {
    lock();
    backlog taken = waiting;
    waiting.count = waiting.dropped = waiting.shortage = 0;
    unlock();
    for (int i = 0; i < taken.count; i++) log_write(level, "UCX: %s", taken.lines[i]);
    /* Other ranks may take this one for dead before it has an error of its own. */
    if (taken.shortage) {
        log_write(DDP_LOG_WARNING,
                  "UCX has run out of %s, so other ranks may lose this one. Raise %s.",
                  taken.shortage == EMFILE ? "descriptors" : "memory",
                  taken.shortage == EMFILE ? "ulimit -n" : "ulimit -v, or the container's limit");
    }
    if (taken.dropped) log_write(level, "UCX: and %d more messages", taken.dropped);
}
