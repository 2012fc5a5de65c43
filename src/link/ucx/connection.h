/* A peer's life, from the first contact to on_lost.
 *
 * Two ranks have two connections, one for the packets of each. When a rank exits, its kernel goes
 * on sending what it holds, unless data arrives on that socket: then it resets the connection, and
 * drops the rest. UCX also stops reading a socket on which a write has failed. With one connection,
 * an answer to a rank that has just finished would lose that rank's last packets.
 *
 * UCX pairs endpoints in the order of their creation, so both ranks open both. They exchange hails
 * on each, and then hellos. Packets start only after those, when UCX has nothing more to send
 * against the flow. */
#ifndef DDP_LINK_UCX_CONNECTION_H
#define DDP_LINK_UCX_CONNECTION_H

#include "link/ucx/state.h"

/* Starts to connect, unless that has happened. */
ucx_peer *ucx_peer_open(ucx_link *link, int rank);

/* `why` must outlive the link. What the peer has sent is still delivered. */
void ucx_peer_fail(ucx_peer *self, const char *why);
void ucx_peer_fail_connection(ucx_peer *self);

/* Delivers nothing more, and tells the peer. */
ucx_peer *ucx_peer_cut(ucx_link *link, int rank, const char *why);

void ucx_peer_request_attention(ucx_peer *self);

/* Moves on every peer that needs it, with events. */
void ucx_peers_attend(ucx_link *link);

/* Once UCX has run out of descriptors it accepts nobody again, and without a buffer it reads
 * nothing. This gives up the peers that would wait in vain, now or later. */
void ucx_peers_check_shortage(ucx_link *link);

/* Gives up waiting for the last packets of failed peers that have long been quiet. */
void ucx_peers_age(ucx_link *link, double seconds);

void ucx_peer_say_farewell(ucx_peer *self);
void ucx_peer_close(ucx_peer *self);

void ucx_on_hail(ucx_link *link, ucx_hail hail);

/* UCX's handler, for the link as `user`. */
ucx_status ucx_on_message(void *user, const void *header, size_t header_bytes, void *data,
                          size_t data_bytes, const struct ucp_am_recv_param *details);

#endif
