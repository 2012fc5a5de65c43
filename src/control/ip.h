/* IP addresses of either family, and this host's interfaces. */
#ifndef DDP_CONTROL_IP_H
#define DDP_CONTROL_IP_H

#include <net/if.h>

#include "control/socket.h"
#include "ddp_abi.h"

enum { IP_MOST_ENDPOINTS = 32, IP_TEXT_CAPACITY = 56 };

enum { FAMILY_IPV4 = 1, FAMILY_IPV6 = 2, FAMILY_ANY = 3 };

/* IPv4 is held in IPv6's form, ::ffff:a.b.c.d. All zeros is no address, or any. */
typedef struct ip_address {
    unsigned char bytes[16];
} ip_address;

typedef struct endpoint_list {
    int count;
    endpoint at[IP_MOST_ENDPOINTS];
} endpoint_list;

typedef struct own_address {
    ip_address ip;
    char interface[IF_NAMESIZE];
    uint32_t speed; /* in Mbit/s; 0 if the driver does not say */
} own_address;

/* The addresses of the interfaces that are up: the fastest first, then IPv4 before IPv6. */
typedef struct own_addresses {
    int count;
    own_address *at; /* from malloc */
} own_addresses;

int ip_family(ip_address ip);
bool ip_equal(ip_address one, ip_address other);
bool ip_is_loopback(ip_address ip);
bool ip_is_link_local(ip_address ip);

ip_address endpoint_ip(const endpoint *at);
int endpoint_port(const endpoint *at);
void endpoint_set_port(endpoint *at, int port);
endpoint endpoint_make(ip_address ip, int port);

/* Such as "10.0.0.1:80" or "[fd00::1]:80". */
void endpoint_describe(const endpoint *at, char text[IP_TEXT_CAPACITY]);

/* Does nothing if the list is full or has it already. */
void endpoint_list_add(endpoint_list *list, const endpoint *at);

ddp_status own_addresses_read(own_addresses *own);

/* The name of the interface that has the address, or null. */
const char *own_addresses_interface(const own_addresses *own, ip_address ip);

/* The families in which that interface can be reached from other networks; 0 if there is none. */
int own_addresses_families(const own_addresses *own, const char *interface);

#endif
