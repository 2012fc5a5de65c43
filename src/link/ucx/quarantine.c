#include "link/ucx/quarantine.h"

#include <stdalign.h>

#include "link/ucx/library.h"

/* The struct is public, but its place in a request is not. */
static ucx_completion *find_completion(char *request, size_t request_bytes, ucx_status status) {
    for (size_t back = sizeof(ucx_completion); back <= request_bytes;
         back += alignof(ucx_completion)) {
        ucx_completion *candidate = (void *)(request - back);
        if (candidate->status == status && candidate->count == 0 && candidate->callback) {
            return candidate;
        }
    }
    return NULL;
}

void ucx_quarantine_hold(ucx_quarantine *self, void *request, size_t request_bytes,
                         ucx_status status) {
    *self = (ucx_quarantine){request, find_completion(request, request_bytes, status)};
    /* One for the second time, and one so that the callback does not run again. */
    if (self->completion) self->completion->count = 2;
}

void ucx_quarantine_end(ucx_quarantine *self) {
    if (self->completion) self->completion->count = 0;
    if (self->request) ucx.ucp_request_free(self->request);
    *self = (ucx_quarantine){0};
}
