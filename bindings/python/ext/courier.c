#include "courier.h"

#include <pthread.h>
#include <signal.h>

#include "gate.h"
#include "waiting.h"

typedef struct job {
    struct job *next;
    courier_fn run;
    void *argument;
} job;

/* Never held while waiting for anything else. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static job *first;
static job *last;
static bool has_thread;

static bool run_next_job(bool as_courier) {
    pthread_mutex_lock(&lock);
    job *next = first;
    if (next) first = next->next;
    if (!next && as_courier) has_thread = false;
    pthread_mutex_unlock(&lock);
    if (!next) return false;
    next->run(next->argument);
    free(next);
    return true;
}

static void *run_courier(void *unused) {
    (void)unused;
    if (!gate_enter()) return NULL;
    PyGILState_STATE state = PyGILState_Ensure();
    while (run_next_job(true)) continue;
    PyGILState_Release(state);
    gate_leave();
    return NULL;
}

/* With signals blocked, so that they go to the program's own threads. */
static bool start_thread(void) {
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, run_courier, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (started) pthread_detach(thread);
    return started;
}

bool courier_post(courier_fn run, void *argument) {
    job *added = malloc(sizeof *added);
    if (!added) return false;
    *added = (job){.run = run, .argument = argument};
    pthread_mutex_lock(&lock);
    *(first ? &last->next : &first) = added;
    last = added;
    /* If no thread can be had, the job stays queued for the next post or drain. */
    if (!has_thread) has_thread = start_thread();
    pthread_mutex_unlock(&lock);
    return true;
}

void courier_run_outside_waits(courier_fn run, void *argument) {
    if (waiting_is_in_signal_handler()) {
        courier_post(run, argument);
    } else {
        run(argument);
    }
}

void courier_run_outside_callbacks(courier_fn run, void *argument) {
    if (callback_is_running_here()) {
        courier_post(run, argument);
    } else {
        courier_run_outside_waits(run, argument);
    }
}

void courier_drain(void) {
    while (run_next_job(false)) continue;
}

void courier_reset_in_child(void) {
    pthread_mutex_init(&lock, NULL);
    first = NULL;
    has_thread = false;
}
