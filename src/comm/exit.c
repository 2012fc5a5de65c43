#include "comm/exit.h"

#include <stdlib.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static list contexts = {&contexts, &contexts};
static int contexts_made;
static bool has_handler, has_handler_for_network;

static void announce(void) {
    pthread_mutex_lock(&lock);
    LIST_EACH(node, &contexts) {
        context *each = LIST_OWNER(node, context, in_guarded);
        list_remove(node);
        post_announce_exit(each->office);
    }
    pthread_mutex_unlock(&lock);
}

/* The parent's contexts are not the child's to speak for. */
static void reset_in_child(void) {
    pthread_mutex_init(&lock, NULL);
    list_init(&contexts);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, reset_in_child);
}

void exit_guard(context *guarded) {
    const job *joined = &guarded->job;
    /* Handlers run last to first, and this one needs UCX, which may have been loaded since. */
    bool *is_set = neighbours_count(guarded->neighbours) < joined->size ? &has_handler_for_network
                                                                        : &has_handler;
    pthread_mutex_lock(&lock);
    guarded->serial = ++contexts_made;
    if (joined->size > 1) {
        if (!*is_set) *is_set = atexit(announce) == 0;
        list_append(&contexts, &guarded->in_guarded);
    }
    pthread_mutex_unlock(&lock);
}

void exit_unguard(context *guarded) {
    pthread_mutex_lock(&lock);
    list_remove(&guarded->in_guarded);
    pthread_mutex_unlock(&lock);
}
