/* Replaces the library's listening, connecting and sleeping, at link time. Its connections are
 * socket pairs that already hold a peer's bytes, so nothing reaches a network and nothing waits. */
#ifndef DDP_TESTS_SCRIPTED_NETWORK_H
#define DDP_TESTS_SCRIPTED_NETWORK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Adds the peer of the next accept or connect. On a local one, ARRIVAL and MEMORIES bring a
 * descriptor each. */
void script_add_peer(const uint8_t *data, size_t size, bool is_local);

/* Closes everything. */
void script_end(void);

#endif
