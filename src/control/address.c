#include "control/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"

#define SECONDS_BETWEEN_LOOK_UPS 0.25

/* Returns 0 or getaddrinfo's error. */
static int resolve(const address *target, int flags, endpoint_list *found) {
    struct addrinfo hints = {.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    struct addrinfo *results = NULL;
    int error = getaddrinfo(target->host, target->port, &hints, &results);
    if (error) return error;
    found->count = 0;
    for (struct addrinfo *next = results; next; next = next->ai_next) {
        endpoint one = {.length = next->ai_addrlen};
        memcpy(&one.address, next->ai_addr, next->ai_addrlen);
        bool repeated = false;
        for (int i = 0; i < found->count; i++) {
            repeated |= found->at[i].length == one.length &&
                        memcmp(&found->at[i].address, next->ai_addr, one.length) == 0;
        }
        if (!repeated && found->count < ADDRESS_MOST_ENDPOINTS) found->at[found->count++] = one;
    }
    freeaddrinfo(results);
    return 0;
}

bool address_parse(const char *text, address *parsed) {
    const char *colon = strrchr(text, ':');
    int64_t port = 0;
    if (!colon || !text_to_integer(colon + 1, 1, 65535, &port)) return false;
    snprintf(parsed->port, sizeof parsed->port, "%hu", (unsigned short)port);

    size_t length = (size_t)(colon - text);
    bool bracketed = length >= 2 && text[0] == '[' && colon[-1] == ']';
    if (bracketed) length -= 2;
    if (length == 0 || length >= sizeof parsed->host) return false;
    text_copy(parsed->host, length + 1, text + bracketed);
    for (const char *at = parsed->host; *at; at++) {
        if ((unsigned char)*at <= ' ' || (unsigned char)*at >= 0x7F) return false;
    }
    endpoint_list numeric;
    if (bracketed) return resolve(parsed, AI_NUMERICHOST, &numeric) == 0;
    return strpbrk(parsed->host, ":[]/@") == NULL;
}

static bool interface_has(const struct sockaddr *own, int family, const void *ip) {
    if (!own || own->sa_family != family) return false;
    if (family == AF_INET) {
        return memcmp((const char *)own + offsetof(struct sockaddr_in, sin_addr), ip, 4) == 0;
    }
    return memcmp((const char *)own + offsetof(struct sockaddr_in6, sin6_addr), ip, 16) == 0;
}

bool address_is_elsewhere(const char *host) {
    struct in6_addr ip = IN6ADDR_ANY_INIT;
    int family = strchr(host, ':') ? AF_INET6 : AF_INET;
    if (inet_pton(family, host, &ip) != 1) return false;
    /* A leading 0 covers "any", IPv6's loopback and IPv4 in IPv6's form. */
    if (ip.s6_addr[0] == 0 || (family == AF_INET && ip.s6_addr[0] == IN_LOOPBACKNET)) return false;

    struct ifaddrs *interfaces = NULL;
    if (getifaddrs(&interfaces) != 0) return false;
    bool here = false;
    for (const struct ifaddrs *next = interfaces; next; next = next->ifa_next) {
        here |= interface_has(next->ifa_addr, family, &ip);
    }
    freeifaddrs(interfaces);
    return !here;
}

/* getaddrinfo has no timeout, so it runs on a thread that can be left behind. */
typedef struct {
    atomic_bool one_has_left; /* the thread or its starter; the second to leave frees this */
    address target;
    int error;
    endpoint_list found;
} look_up;

static void *run_look_up(void *argument) {
    look_up *task = argument;
    task->error = resolve(&task->target, 0, &task->found);
    if (atomic_exchange(&task->one_has_left, true)) free(task);
    return NULL;
}

static int start_without_signals(pthread_t *thread, look_up *task) {
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(thread, NULL, run_look_up, task);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error;
}

static ddp_status keep_waiting(const address *target, waiter *wait, int last_error) {
    char awaited[sizeof target->host + 32];
    snprintf(awaited, sizeof awaited, "the name \"%s\" to resolve", target->host);
    waiter_warn(wait, awaited);
    if (!waiter_expired(wait)) return waiter_pause(wait);
    return status_fail(DDP_ERROR_TIMEOUT,
                       "The name \"%s\" did not resolve within %g s: %s. Check the address, or "
                       "give an IP address.",
                       target->host, wait->timeout,
                       last_error ? gai_strerror(last_error) : "no answer");
}

/* On DDP_OK, *error is the look-up's outcome. */
static ddp_status look_up_once(const address *target, waiter *wait, endpoint_list *found,
                               int *error) {
    look_up *task = calloc(1, sizeof *task);
    if (!task) return status_fail(DDP_ERROR_RESOURCE, "No memory to look up an address.");
    task->target = *target;
    pthread_t thread;
    int start_error = start_without_signals(&thread, task);
    if (start_error) {
        free(task);
        return status_fail_errno(start_error, "Cannot start a thread to look up an address");
    }

    ddp_status status = DDP_OK;
    while (status == DDP_OK && !atomic_load(&task->one_has_left)) {
        status = keep_waiting(target, wait, *error);
    }
    if (!atomic_exchange(&task->one_has_left, true)) {
        pthread_detach(thread);
        return status; /* NOLINT(clang-analyzer-unix.Malloc): the thread frees it */
    }
    pthread_join(thread, NULL);
    *error = task->error;
    *found = task->found;
    free(task);
    return status;
}

ddp_status address_look_up(const address *target, waiter *wait, endpoint_list *found) {
    if (resolve(target, AI_NUMERICHOST, found) == 0) return DDP_OK;
    int error = 0;
    ddp_status status = look_up_once(target, wait, found, &error);
    while (status == DDP_OK && error) {
        double again_at = clock_now() + SECONDS_BETWEEN_LOOK_UPS;
        while (status == DDP_OK && clock_now() < again_at) {
            status = keep_waiting(target, wait, error);
        }
        if (status == DDP_OK) status = look_up_once(target, wait, found, &error);
    }
    return status;
}
