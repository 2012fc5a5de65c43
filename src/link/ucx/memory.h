/* Blocks of the arena that are registered with UCX, each once, and the tickets that name them. */
#ifndef DDP_LINK_UCX_MEMORY_H
#define DDP_LINK_UCX_MEMORY_H

#include "link/ucx/state.h"

bool ucx_expose(transport *base, const void *data, size_t bytes, link_ticket *ticket,
                void **exposure);
void ucx_conceal(transport *base, void *exposure);

void ucx_copy_ticket(link_ticket *target, const link_ticket *source);

/* False unless the ticket is whole and covers the range. The key lies in the ticket. */
bool ucx_read_ticket(const link_ticket *ticket, size_t offset, size_t bytes, uint64_t *address,
                     const void **packed_key);

/* NULL for memory outside the arena, or that UCX cannot register. Any other needs a release. */
ucx_registration *ucx_registration_find(ucx_link *link, const void *data, size_t bytes);
void ucx_registration_release(ucx_registration *self);
ucx_memory *ucx_registration_memory(const ucx_registration *self);

/* Drops those whose blocks nobody else holds, or all once the link is closing. */
void ucx_registrations_sweep(ucx_link *link);

#endif
