#include "control/ip.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/status.h"
#include "base/text.h"

enum { IPV4_AT = 12 };

static const ip_address ipv4_prefix = {{[10] = 0xFF, [11] = 0xFF}};

int ip_family(ip_address ip) {
    return memcmp(ip.bytes, ipv4_prefix.bytes, IPV4_AT) == 0 ? FAMILY_IPV4 : FAMILY_IPV6;
}

bool ip_equal(ip_address one, ip_address other) {
    return memcmp(one.bytes, other.bytes, sizeof one.bytes) == 0;
}

bool ip_is_loopback(ip_address ip) {
    if (ip_family(ip) == FAMILY_IPV4) return ip.bytes[IPV4_AT] == IN_LOOPBACKNET;
    return ip_equal(ip, (ip_address){{[15] = 1}});
}

bool ip_is_link_local(ip_address ip) { return ip.bytes[0] == 0xFE && (ip.bytes[1] & 0xC0) == 0x80; }

static ip_address ip_of(const void *address, int family) {
    ip_address ip = ipv4_prefix;
    const char *bytes = address;
    if (family == AF_INET) {
        memcpy(ip.bytes + IPV4_AT, bytes + offsetof(struct sockaddr_in, sin_addr), 4);
    } else {
        memcpy(ip.bytes, bytes + offsetof(struct sockaddr_in6, sin6_addr), sizeof ip.bytes);
    }
    return ip;
}

ip_address endpoint_ip(const endpoint *at) { return ip_of(&at->address, at->address.ss_family); }

_Static_assert(offsetof(struct sockaddr_in, sin_port) == offsetof(struct sockaddr_in6, sin6_port),
               "both families have the port in one place");

int endpoint_port(const endpoint *at) {
    in_port_t port = 0;
    memcpy(&port, (const char *)&at->address + offsetof(struct sockaddr_in, sin_port), sizeof port);
    return ntohs(port);
}

void endpoint_set_port(endpoint *at, int port) {
    in_port_t number = htons((uint16_t)port);
    memcpy((char *)&at->address + offsetof(struct sockaddr_in, sin_port), &number, sizeof number);
}

endpoint endpoint_make(ip_address ip, int port) {
    struct sockaddr_in four = {.sin_family = AF_INET};
    struct sockaddr_in6 six = {.sin6_family = AF_INET6};
    memcpy(&four.sin_addr, ip.bytes + IPV4_AT, sizeof four.sin_addr);
    memcpy(&six.sin6_addr, ip.bytes, sizeof six.sin6_addr);
    bool is_ipv4 = ip_family(ip) == FAMILY_IPV4;
    endpoint made = {.length = is_ipv4 ? sizeof four : sizeof six};
    memcpy(&made.address, is_ipv4 ? (const void *)&four : (const void *)&six, made.length);
    endpoint_set_port(&made, port);
    return made;
}

void endpoint_describe(const endpoint *at, char text[IP_TEXT_CAPACITY]) {
    ip_address ip = endpoint_ip(at);
    bool is_ipv4 = ip_family(ip) == FAMILY_IPV4;
    char host[INET6_ADDRSTRLEN] = "";
    inet_ntop(is_ipv4 ? AF_INET : AF_INET6, ip.bytes + (is_ipv4 ? IPV4_AT : 0), host, sizeof host);
    snprintf(text, IP_TEXT_CAPACITY, is_ipv4 ? "%s:%hu" : "[%s]:%hu", host,
             (unsigned short)endpoint_port(at));
}

void endpoint_list_add(endpoint_list *list, const endpoint *at) {
    for (int i = 0; i < list->count; i++) {
        const endpoint *known = &list->at[i];
        if (known->length == at->length && !memcmp(&known->address, &at->address, at->length)) {
            return;
        }
    }
    if (list->count < IP_MOST_ENDPOINTS) list->at[list->count++] = *at;
}

static uint32_t speed_of(const char *interface, int any_socket) {
    struct ethtool_cmd link = {.cmd = ETHTOOL_GSET};
    struct ifreq request = {.ifr_data = (char *)&link};
    text_copy(request.ifr_name, sizeof request.ifr_name, interface);
    if (ioctl(any_socket, SIOCETHTOOL, &request) != 0) return 0;
    uint32_t speed = (uint32_t)link.speed_hi << 16 | link.speed;
    return speed == (uint32_t)SPEED_UNKNOWN ? 0 : speed;
}

static bool is_better(const own_address *one, const own_address *other) {
    if (one->speed != other->speed) return one->speed > other->speed;
    return ip_family(one->ip) < ip_family(other->ip);
}

static bool is_usable(const struct ifaddrs *entry) {
    return entry->ifa_addr && (entry->ifa_flags & IFF_UP) &&
           (entry->ifa_addr->sa_family == AF_INET || entry->ifa_addr->sa_family == AF_INET6);
}

static void insert_address(own_addresses *own, const struct ifaddrs *entry, int any_socket) {
    own_address next = {.ip = ip_of(entry->ifa_addr, entry->ifa_addr->sa_family)};
    text_copy(next.interface, sizeof next.interface, entry->ifa_name);
    next.interface[strcspn(next.interface, ":")] = '\0'; /* "eth0:1" is an address of eth0 */
    next.speed = speed_of(next.interface, any_socket);
    int at = own->count++;
    for (; at > 0 && is_better(&next, &own->at[at - 1]); at--) own->at[at] = own->at[at - 1];
    own->at[at] = next;
}

ddp_status own_addresses_read(own_addresses *own) {
    *own = (own_addresses){0};
    struct ifaddrs *entries = NULL;
    if (getifaddrs(&entries) != 0) {
        return status_fail_errno(errno, "Cannot list the network interfaces");
    }
    size_t count = 0;
    for (const struct ifaddrs *next = entries; next; next = next->ifa_next) count++;
    own->at = calloc(count + 1, sizeof *own->at);
    int any_socket = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    for (const struct ifaddrs *next = entries; own->at && next; next = next->ifa_next) {
        if (is_usable(next)) insert_address(own, next, any_socket);
    }
    if (any_socket >= 0) close(any_socket);
    freeifaddrs(entries);
    return own->at ? DDP_OK : status_fail_errno(ENOMEM, "Cannot list the network interfaces");
}

const char *own_addresses_interface(const own_addresses *own, ip_address ip) {
    for (const own_address *next = own->at; next < own->at + own->count; next++) {
        bool both_loopback = ip_is_loopback(ip) && ip_is_loopback(next->ip);
        if (both_loopback || ip_equal(next->ip, ip)) return next->interface;
    }
    return NULL;
}

int own_addresses_families(const own_addresses *own, const char *interface) {
    int families = 0;
    for (const own_address *next = own->at; next < own->at + own->count; next++) {
        if (strcmp(next->interface, interface) != 0 || ip_is_link_local(next->ip)) continue;
        families |= ip_family(next->ip);
    }
    return families;
}
