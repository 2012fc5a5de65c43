/* Sends and pulls, from their start to on_done. Their records are reused. */
#ifndef DDP_LINK_UCX_TRANSFER_H
#define DDP_LINK_UCX_TRANSFER_H

#include "link/ucx/state.h"

link_result ucx_send(transport *base, int rank, const packet *sent, void *token);
link_result ucx_pull(transport *base, int rank, const link_ticket *ticket, size_t offset,
                     void *target, size_t bytes, void *token);

/* Counts as a notice until the connection is open at this end. Sends nothing. */
void ucx_await_opening(ucx_peer *peer, const ucx_connection *way);

/* The link's own messages, which have no on_done. */
void ucx_send_hail(ucx_peer *peer, const ucx_connection *way, ucx_hail_kind kind);
void ucx_send_notice(ucx_peer *peer, const ucx_connection *way, ucx_kind kind, uint32_t number);

/* Those that came before the connection was open. They fail if the peer has. */
void ucx_start_waiting_pulls(ucx_peer *peer);

/* Gives on_done for those that UCX has finished with. */
void ucx_transfers_report(ucx_link *link);

/* Fails the peer's transfers without waiting for UCX any longer. */
void ucx_transfers_abandon(ucx_peer *peer);

/* Before the worker goes, and after. */
void ucx_transfers_give_back(ucx_link *link);
void ucx_transfers_free(ucx_link *link);

#endif
