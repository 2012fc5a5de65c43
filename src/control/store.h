/* Messages in the host's key-value store. Any value may be left from an earlier join, so none is
 * believed unless it leads to a live socket or holds a random number of this join. */
#ifndef DDP_CONTROL_STORE_H
#define DDP_CONTROL_STORE_H

#include "control/meeting.h"

typedef enum store_topic {
    STORE_LOCATION, /* by generation: where rank 0 listens */
    STORE_CALL, /* by location: a GREETING from a rank that cannot connect there, or a FAILURE */
    STORE_ENDPOINTS, /* by location: where that rank 0 listens for such ranks */
} store_topic;

ddp_status store_put(const meeting *plan, store_topic topic, uint64_t number,
                     const wire_message *message);

/* An absent or oversized value gives DDP_OK and a message of kind WIRE_INVALID. */
ddp_status store_get(const meeting *plan, store_topic topic, uint64_t number,
                     wire_message *message);

#endif
