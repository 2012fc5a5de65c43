/* The buckets for one pytree of gradients. All programs that average the same tree share them. */
#ifndef DDP_JAX_GRADIENT_SET_H
#define DDP_JAX_GRADIENT_SET_H

#include "call.h"

struct gradient_set {
    ddp_buckets *buckets;
    size_t count;
    ddp_tensor *in_buckets; /* where each leaf lies */
    ddp_tensor *in_xla;     /* the same, for the caller to point at XLA's buffers */
    int32_t *bucket_of;
    char *names; /* a line for each leaf */
    size_t name_bytes;
    int32_t device_type, device_index;
    gradient_set *next;
};

/* Collective the first time that the team meets these leaves. That is in program order, so all
 * ranks do it at the same point. */
ddp_status gradient_set_for(call *asked, gradient_set **set);

/* Takes a whole list, or null. */
void gradient_sets_destroy(gradient_set *first);

#endif
