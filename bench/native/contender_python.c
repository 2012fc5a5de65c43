/* Makes the harness a library for bench/ranks/gloo.py, which sets these functions and calls main.
 */
#include "contender.h"

void (*python_open)(void);
bool (*python_prepare)(const char *name, bool is_bfloat16, void *in, size_t in_bytes, void *out,
                       size_t out_bytes, const size_t *in_counts, const size_t *out_counts);
void (*python_run)(void);
void (*python_close)(void);

void contender_open(const char *variant) {
    (void)variant;
    python_open();
}

const char *contender_prepare(collective_call *call) {
    call_allocate_private(call);
    if (python_prepare(call->name, call->is_bfloat16, call->in, call->in_bytes, call->out,
                       call->out_bytes, call->in_counts, call->out_counts))
        return NULL;
    call_free_private(call);
    return "it has no such collective";
}

void contender_run(const collective_call *call) {
    (void)call;
    python_run();
}

void contender_release(collective_call *call) { call_free_private(call); }

void contender_close(void) { python_close(); }
