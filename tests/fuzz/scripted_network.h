/* Replaces the library's listening, connecting and sleeping, at link time. Its connections are
 * socket pairs that already hold a peer's bytes, so nothing reaches a network and nothing waits. */
#ifndef DDP_TESTS_SCRIPTED_NETWORK_H
#define DDP_TESTS_SCRIPTED_NETWORK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Adds the peer of the next accept or connect, which has sent these bytes. */
void script_add_peer(const uint8_t *data, size_t size, bool is_local);

/* Likewise, but each message is a byte for its kind, a byte for its length, and its body, so that
 * few mutations are wasted on headers. From a local peer, ARRIVAL and MEMORIES bring a descriptor.
 */
void script_add_rank(const uint8_t *data, size_t size, bool is_local);

/* Closes everything. */
void script_end(void);

#endif
