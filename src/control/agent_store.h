/* A client of the TCPStore that torchrun's agent serves at MASTER_ADDR and MASTER_PORT. */
#ifndef DDP_CONTROL_AGENT_STORE_H
#define DDP_CONTROL_AGENT_STORE_H

#include "control/meeting.h"

/* Tries the plan's address until the deadline. Close the store whatever the outcome. */
ddp_status agent_store_open(const meeting *plan, waiter *wait, agent_store **opened);

ddp_status agent_store_set(agent_store *self, const char *key, const wire_message *value);

/* An absent value gives a message of length 0. */
ddp_status agent_store_get(agent_store *self, const char *key, wire_message *value);

/* Accepts null. */
void agent_store_close(agent_store *self);

#endif
