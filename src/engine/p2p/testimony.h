/* What a set of ranks has called. It travels with each message of the opening, so that any
 * difference shows in the one exchange that every collective has, whatever its algorithm. */
#ifndef DDP_ENGINE_P2P_TESTIMONY_H
#define DDP_ENGINE_P2P_TESTIMONY_H

#include "engine/engine.h"

typedef struct testimony {
    witness usual;
    uint64_t balance; /* the sum of their collective_balance */
    pace slowest;
    uint16_t is_withdrawn;
    uint16_t lacks_pack; /* some rank's blocks are too large for one */
    uint32_t is_divided; /* only then do the last two fields mean anything */
    char usual_label[LABEL_CAPACITY];
    witness odd;
    char odd_label[LABEL_CAPACITY];
} testimony;

void testimony_init(testimony *self, const collective *call, const team *ranks);

/* How much of it has to travel. */
size_t testimony_bytes(const testimony *self);

/* For one that came from another rank with that many bytes. False if it is malformed. */
bool testimony_check(testimony *self, size_t bytes, const team *ranks);

/* The sets of ranks are disjoint. The result does not depend on which of the two is `self`. */
void testimony_merge(testimony *self, const testimony *other);

/* Whether the data that travels with it can be used. */
static inline bool testimony_is_sound(const testimony *self) {
    return !self->is_divided && !self->is_withdrawn && !self->lacks_pack;
}

#endif
