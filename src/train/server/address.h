/* Where a server is: "host:port", or "@name" for a Unix socket. */
#ifndef DDP_TRAIN_SERVER_ADDRESS_H
#define DDP_TRAIN_SERVER_ADDRESS_H

#include "control/address.h"

enum { SERVER_ADDRESS_CAPACITY = 272 };

#define SERVER_ADDRESS_FORMS "host:port, [IPv6]:port or @name"

typedef struct server_address {
    char text[SERVER_ADDRESS_CAPACITY]; /* printable */
    bool is_name;
    address network; /* unless it is a name */
} server_address;

/* Of the first `length` characters. The port may be 0. If it fails, the text is still fit to show.
 */
bool server_address_parse(const char *text, size_t length, server_address *parsed);

server_address server_address_of_number(uint64_t number);

/* A name that no other server has. */
server_address server_address_draw(void);

endpoint server_address_socket(const server_address *name);

#endif
