/* The order in which a link tries the ports of a range. */
#ifndef DDP_LINK_PORTS_H
#define DDP_LINK_PORTS_H

#include <stdbool.h>
#include <unistd.h>

#include "base/settings.h"

typedef struct port_search {
    port_range range;
    int offset; /* of the first port to try */
    int tries;
} port_search;

/* Ranks that start together can push each other off a port that then stays free, so the range is
 * passed several times, with pauses that differ between them. */
static inline bool port_search_next(port_search *self, int *port) {
    enum { PASSES = 8 };
    int count = self->range.last - self->range.first + 1;
    if (self->tries == PASSES * count) return false;
    if (self->tries > 0 && self->tries % count == 0) usleep(1000 + (unsigned)getpid() % 7 * 1000);
    *port = self->range.first + (self->offset % count + self->tries++) % count;
    return true;
}

#endif
