/* "host:port": parsing it, and looking it up without outstaying the deadline. */
#ifndef DDP_CONTROL_ADDRESS_H
#define DDP_CONTROL_ADDRESS_H

#include "control/socket.h"
#include "control/waiter.h"

enum { ADDRESS_MOST_ENDPOINTS = 8 };

typedef struct address {
    char host[256]; /* printable */
    char port[6];
} address;

typedef struct endpoint_list {
    int count;
    endpoint at[ADDRESS_MOST_ENDPOINTS];
} endpoint_list;

bool address_parse(const char *text, address *parsed);

/* True only for an IP address that is certainly not this host's. A name is not looked up. */
bool address_is_elsewhere(const char *host);

/* Tries until the deadline: a scheduler may publish the name after it has started the ranks. */
ddp_status address_look_up(const address *target, waiter *wait, endpoint_list *found);

#endif
