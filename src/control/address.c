#include "control/address.h"

#include <netdb.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "base/thread.h"

#define SECONDS_AFTER_FAILURE 0.25
#define SECONDS_AFTER_ANSWER 2.0

/* Returns 0 or getaddrinfo's error. */
static int resolve(const char *host, int flags, endpoint_list *found) {
    struct addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM};
    struct addrinfo *results = NULL;
    int error = getaddrinfo(host, NULL, &hints, &results);
    if (error) return error;
    found->count = 0;
    for (struct addrinfo *next = results; next; next = next->ai_next) {
        endpoint one = {.length = next->ai_addrlen};
        memcpy(&one.address, next->ai_addr, next->ai_addrlen);
        endpoint_list_add(found, &one);
    }
    freeaddrinfo(results);
    return 0;
}

bool address_is_numeric(const char *host, endpoint *at) {
    endpoint_list found = {0};
    if (resolve(host, AI_NUMERICHOST, &found) != 0) return false;
    *at = found.at[0];
    return true;
}

bool address_is_loopback(const char *host) {
    endpoint at;
    if (address_is_numeric(host, &at)) return ip_is_loopback(endpoint_ip(&at));
    return strcasecmp(host, "localhost") == 0;
}

static bool parse_host(const char *text, size_t length, bool needs_brackets, address *parsed) {
    bool bracketed = length >= 2 && text[0] == '[' && text[length - 1] == ']';
    if (bracketed) length -= 2;
    if (length == 0 || length >= sizeof parsed->host) return false;
    text_copy(parsed->host, length + 1, text + bracketed);
    for (const char *at = parsed->host; *at; at++) {
        if ((unsigned char)*at <= ' ' || (unsigned char)*at >= 0x7F) return false;
    }
    if (!bracketed && !strpbrk(parsed->host, ":[]/@")) return true;
    endpoint numeric;
    return (bracketed || !needs_brackets) && address_is_numeric(parsed->host, &numeric);
}

bool address_parse(const char *text, address *parsed) {
    const char *colon = strrchr(text, ':');
    int64_t port = 0;
    if (!colon || !text_to_integer(colon + 1, 1, 65535, &port)) return false;
    parsed->port = (int)port;
    return parse_host(text, (size_t)(colon - text), true, parsed);
}

bool address_parse_host(const char *text, address *parsed) {
    parsed->port = 0;
    return parse_host(text, strlen(text), false, parsed);
}

/* getaddrinfo has no timeout, so it runs on a thread that can be left behind. */
struct look_up {
    atomic_bool one_has_left; /* the thread or its starter; the second to leave frees this */
    pthread_t thread;
    address target;
    int error;
    endpoint_list found;
};

static void *run_look_up(void *argument) {
    look_up *task = argument;
    task->error = resolve(task->target.host, 0, &task->found);
    if (atomic_exchange(&task->one_has_left, true)) free(task);
    return NULL;
}

static ddp_status start_look_up(resolver *names, const char *host) {
    look_up *task = calloc(1, sizeof *task);
    if (!task) return status_fail(DDP_ERROR_RESOURCE, "No memory to look up an address.");
    text_copy(task->target.host, sizeof task->target.host, host);
    ddp_status status = thread_start(run_look_up, task, "ddp-look-up", &task->thread);
    if (status == DDP_OK) {
        names->running = task;
    } else {
        free(task);
    }
    return status;
}

ddp_status resolver_step(resolver *names, const char *host) {
    const look_up *task = names->running;
    if (task && atomic_load(&task->one_has_left)) {
        names->error = task->error;
        if (!task->error) names->found = task->found;
        names->again_at =
            clock_now() + (task->error ? SECONDS_AFTER_FAILURE : SECONDS_AFTER_ANSWER);
        resolver_close(names);
    }
    if (names->running || clock_now() < names->again_at) return DDP_OK;
    if (resolve(host, AI_NUMERICHOST, &names->found) == 0) return DDP_OK;
    return start_look_up(names, host);
}

ddp_status resolver_fail(const resolver *names, const char *host, double timeout) {
    return status_fail(DDP_ERROR_TIMEOUT,
                       "The name \"%s\" did not resolve within %g s: %s. Check the address, or "
                       "give an IP address.",
                       host, timeout, names->error ? gai_strerror(names->error) : "no answer");
}

void resolver_close(resolver *names) {
    look_up *task = names->running;
    names->running = NULL;
    if (!task) return;
    pthread_t thread = task->thread;
    if (atomic_exchange(&task->one_has_left, true)) {
        pthread_join(thread, NULL);
        free(task);
    } else {
        pthread_detach(thread);
    }
}
