/* A server: it listens, and serves whoever has its token, on one thread of its own. */
#ifndef DDP_TRAIN_SERVER_SERVER_H
#define DDP_TRAIN_SERVER_SERVER_H

#include "train/server/address.h"

/* The token is empty if there is none. */
ddp_status server_create(const server_address *at, const char *token, ddp_server **created);
void server_destroy(ddp_server *self);

/* With the port that it got. */
const server_address *server_get_address(const ddp_server *self);
ddp_server_load server_get_load(const ddp_server *self);

/* True in a forked child, where nothing of it may be used. */
bool server_is_inherited(const ddp_server *self);

#endif
