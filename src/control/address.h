/* "host:port": parsing it, and looking it up without ever waiting for the answer. */
#ifndef DDP_CONTROL_ADDRESS_H
#define DDP_CONTROL_ADDRESS_H

#include "control/ip.h"

typedef struct address {
    char host[256]; /* printable */
    int port;
} address;

typedef struct look_up look_up;

/* Starts zeroed. Asks again and again: a scheduler may publish or move a name after it has started
 * the ranks. */
typedef struct resolver {
    look_up *running;
    double again_at;
    int error;           /* getaddrinfo's latest */
    endpoint_list found; /* the latest answer, with port 0 */
} resolver;

bool address_parse(const char *text, address *parsed);

/* Takes a host without a port; IPv6 may have brackets. */
bool address_parse_host(const char *text, address *parsed);

/* False for a name. */
bool address_is_numeric(const char *host, endpoint *at);

/* "localhost", or a number that means it. No name is looked up. */
bool address_is_loopback(const char *host);

/* Brings `found` up to date. Fails only for lack of resources. */
ddp_status resolver_step(resolver *names, const char *host);

/* For a name that has not resolved by the deadline. */
ddp_status resolver_fail(const resolver *names, const char *host, double timeout);

void resolver_close(resolver *names);

#endif
