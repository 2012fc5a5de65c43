#include "doctor/surroundings.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "messages.h"

/* Linux takes three seconds to find that a neighbour does not exist. */
enum { MILLISECONDS_TO_ANSWER = 4000, MOST_ADDRESSES = 4 };

static const char *value_of(const char *variable) {
    const char *value = getenv(variable);
    return value && *value ? value : NULL;
}

static bool describe_address(const struct sockaddr *at, char text[NI_MAXHOST]) {
    if (!at || (at->sa_family != AF_INET && at->sa_family != AF_INET6)) return false;
    socklen_t length =
        at->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    return getnameinfo(at, length, text, NI_MAXHOST, NULL, 0, NI_NUMERICHOST) == 0;
}

static bool is_loopback(const char *number) {
    return strncmp(number, "127.", 4) == 0 || strcmp(number, "::1") == 0;
}

static void describe_interfaces(void) {
    struct ifaddrs *entries = NULL;
    if (getifaddrs(&entries) != 0) return;
    int usable = 0;
    for (const struct ifaddrs *next = entries; next; next = next->ifa_next) {
        char number[NI_MAXHOST];
        if (!describe_address(next->ifa_addr, number) || is_loopback(number) || strchr(number, '%'))
            continue;
        bool is_running = next->ifa_flags & IFF_RUNNING;
        usable += is_running;
        show("  interface %s: %s%s", next->ifa_name, number,
             is_running ? "" : " (down, or no link)");
    }
    freeifaddrs(entries);
    if (!usable) show("  No interface is up and has an address, so no other host can be reached.");
}

void surroundings_describe(void) {
    static const char *const variables[] = {"RANK",
                                            "WORLD_SIZE",
                                            "LOCAL_WORLD_SIZE",
                                            "MASTER_ADDR",
                                            "MASTER_PORT",
                                            "OMPI_COMM_WORLD_RANK",
                                            "OMPI_COMM_WORLD_SIZE",
                                            "PMI_RANK",
                                            "PMI_SIZE",
                                            "SLURM_PROCID",
                                            "SLURM_STEP_NUM_TASKS",
                                            "SLURM_STEP_NODELIST",
                                            "LIBDDP_ADDRESS",
                                            "LIBDDP_JOB",
                                            "LIBDDP_GENERATION",
                                            "LIBDDP_INTERFACE",
                                            "LIBDDP_PORTS",
                                            NULL};
    for (const char *const *name = variables; *name; name++) {
        if (value_of(*name)) show("  %s=%s", *name, value_of(*name));
    }
    describe_interfaces();
}

/* Returns 0 or an errno value. */
static int knock(const struct addrinfo *to) {
    int fd = socket(to->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return errno;
    int error = connect(fd, to->ai_addr, to->ai_addrlen) ? errno : 0;
    if (error == EINPROGRESS) {
        struct pollfd watched = {.fd = fd, .events = POLLOUT};
        socklen_t length = sizeof error;
        error = ETIMEDOUT;
        if (poll(&watched, 1, MILLISECONDS_TO_ANSWER) == 1)
            getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &length);
    }
    close(fd);
    return error;
}

static const char *advice_on(int error) {
    switch (error) {
    case 0:
        return "a program listens. If that is neither rank 0 nor its launcher, choose another "
               "port.";
    case ECONNREFUSED:
        return "the host answers, and nothing listens now. Start rank 0 there at the same time, "
               "and read its output; a firewall can also refuse so.";
    case ETIMEDOUT:
        return "no answer. A firewall drops the packets, or the host is down. Open this port, and "
               "a range that you give in LIBDDP_PORTS.";
    case ENETUNREACH:
    case EADDRNOTAVAIL:
        return "this host has no route there. Give an address of rank 0 on a network that all "
               "hosts share.";
    case EHOSTUNREACH:
        return "no host has that address, or it is down. Check the address.";
    default:
        return strerror(error);
    }
}

static void try_host(const char *host, const char *port) {
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found = NULL;
    int error = getaddrinfo(host, port, &hints, &found);
    if (error) {
        show("  %s does not resolve here: %s. Add it to /etc/hosts, or give an IP address.", host,
             gai_strerror(error));
        return;
    }
    int tried = 0;
    for (const struct addrinfo *next = found; next && tried++ < MOST_ADDRESSES;
         next = next->ai_next) {
        char number[NI_MAXHOST];
        if (!describe_address(next->ai_addr, number)) continue;
        if (is_loopback(number)) {
            show("  %s means loopback here (%s). Unless rank 0 runs on this host, give the address "
                 "that its host has on the network.",
                 host, number);
        }
        if (port) show("  %s, port %s: %s", number, port, advice_on(knock(next)));
    }
    freeaddrinfo(found);
}

void surroundings_try_rank_0(const char *address) {
    if (!address) address = value_of("LIBDDP_ADDRESS");
    const char *host = address ? address : value_of("MASTER_ADDR");
    const char *colon = address ? strrchr(address, ':') : NULL;
    if (!host || (address && !colon)) return;
    int length = (int)(colon ? (size_t)(colon - host) : strlen(host));
    int brackets = *host == '[' && length >= 2;
    char name[256];
    snprintf(name, sizeof name, "%.*s", length - 2 * brackets, host + brackets);
    try_host(name, colon ? colon + 1 : value_of("MASTER_PORT"));
}
