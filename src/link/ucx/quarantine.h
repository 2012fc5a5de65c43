/* Holds a failed request until UCX has returned.
 *
 * If a write fails when part of a message is out, UCX's TCP transport completes the send twice. The
 * second time it touches the request, which may be another's by then, and a build with assertions
 * aborts unless the request still counts a completion to come. */
#ifndef DDP_LINK_UCX_QUARANTINE_H
#define DDP_LINK_UCX_QUARANTINE_H

#include "link/ucx/ucx_api.h"

typedef struct ucx_quarantine {
    void *request;              /* NULL when empty */
    ucx_completion *completion; /* within it, or NULL */
} ucx_quarantine;

/* From the request's callback. UCX's part of a request is the `request_bytes` before it. */
void ucx_quarantine_hold(ucx_quarantine *self, void *request, size_t request_bytes,
                         ucx_status status);

/* Frees the request, if there is one. Not from a callback. */
void ucx_quarantine_end(ucx_quarantine *self);

#endif
