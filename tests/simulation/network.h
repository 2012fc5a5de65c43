/* Links between ranks that all lie in this process, on which the test decides what arrives when. */
#ifndef DDP_TESTS_SIMULATION_NETWORK_H
#define DDP_TESTS_SIMULATION_NETWORK_H

#include "link/link.h"
#include "simulation/world.h"

typedef struct network network;

/* With a seed of 0 the links do the same each time: they copy, and are never busy. */
network *network_create(const int *host_of, int size, uint64_t seed);
void network_destroy(network *self);

/* The network owns them. */
transport *network_link(network *self, int rank, bool is_far_end);

/* Delivers all that is on its way, or with a seed a random part. False if nothing was. */
bool network_deliver(network *self);

/* Less than `bound`; always 0 without a seed. */
uint64_t network_random(network *self, uint64_t bound);

/* From here on it behaves as one without a seed. */
void network_drop_seed(network *self);

far_traffic network_traffic_of(const network *self, int rank);

#endif
