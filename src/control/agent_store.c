#include "control/agent_store.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/status.h"

/* A request is one of these bytes and its arguments. Integers are in the host's byte order; a
 * string is a 64-bit length and its bytes. The format is private to torch. */
enum { QUERY_VALIDATE = 0, QUERY_SET = 1, QUERY_GET = 3, QUERY_CHECK = 5 };
enum { VALIDATION_NUMBER = 0x3C85F7CE, KEY_IS_READY = 0, KEY_IS_ABSENT = 1, KEY_CAPACITY = 96 };

#define SECONDS_PER_ROUND_OF_CONNECTS 4.0

struct agent_store {
    const meeting *plan;
    waiter *wait;
    int fd;
    size_t length;
    unsigned char request[WIRE_CAPACITY + 2 * KEY_CAPACITY];
};

static ddp_status fail_store(const agent_store *self, ddp_status status, int error) {
    errno = error;
    return status_fail(status,
                       "Cannot use %s: %m. Check that torchrun runs there and can be reached, or "
                       "set LIBDDP_ADDRESS to rank 0's host and a free port.",
                       self->plan->place);
}

/* ---- Connecting ---- */

/* Connects to all at once, and keeps the first that succeeds. */
static ddp_status connect_to_any(agent_store *self, const endpoint_list *hosts, int *error) {
    struct pollfd tries[IP_MOST_ENDPOINTS];
    size_t count = 0;
    for (int i = 0; i < hosts->count; i++) {
        endpoint target = hosts->at[i];
        endpoint_set_port(&target, self->plan->address.port);
        int fd = socket_connect(&target);
        if (fd < 0) *error = -fd;
        if (fd >= 0) tries[count++] = (struct pollfd){.fd = fd, .events = POLLOUT};
    }
    ddp_status status = DDP_OK;
    double give_up_at = clock_now() + SECONDS_PER_ROUND_OF_CONNECTS;
    while (status == DDP_OK && count > 0 && self->fd < 0 && clock_now() < give_up_at &&
           !waiter_expired(self->wait)) {
        status = waiter_poll(self->wait, tries, count, CLOCK_TICK);
        for (size_t i = count; i-- > 0 && self->fd < 0;) {
            if (!tries[i].revents) continue;
            *error = -socket_error(tries[i].fd);
            if (*error) socket_close(tries[i].fd);
            if (!*error) self->fd = tries[i].fd;
            tries[i] = tries[--count];
        }
    }
    while (count > 0) socket_close(tries[--count].fd);
    return status;
}

static ddp_status connect_by_deadline(agent_store *self, resolver *names) {
    const char *host = self->plan->address.host;
    int error = ETIMEDOUT;
    while (true) {
        ddp_status status = resolver_step(names, host);
        if (status == DDP_OK) status = connect_to_any(self, &names->found, &error);
        if (status != DDP_OK || self->fd >= 0) return status;
        waiter_warn(self->wait, self->plan->place);
        if (waiter_expired(self->wait)) break;
        status = waiter_pause(self->wait);
        if (status != DDP_OK) return status;
    }
    if (names->found.count == 0) return resolver_fail(names, host, self->wait->timeout);
    return fail_store(self, DDP_ERROR_TIMEOUT, error);
}

/* ---- Requests ---- */

static void put(agent_store *self, const void *bytes, size_t length) {
    memcpy(self->request + self->length, bytes, length);
    self->length += length;
}

static void put_string(agent_store *self, const void *bytes, uint64_t length) {
    put(self, &length, sizeof length);
    put(self, bytes, length);
}

static void begin_request(agent_store *self, unsigned char query) {
    self->length = 0;
    put(self, &query, 1);
}

/* Several jobs can share one rendezvous store. */
static void put_key(agent_store *self, const char *key) {
    char whole[KEY_CAPACITY];
    snprintf(whole, sizeof whole, "/%s/%016" PRIx64, key, self->plan->launcher_job);
    put_string(self, whole, strlen(whole));
}

static ddp_status send_request(const agent_store *self) {
    int error = socket_send(self->fd, self->request, self->length, NULL);
    return error ? fail_store(self, DDP_ERROR_SYSTEM, -error) : DDP_OK;
}

static ddp_status receive(const agent_store *self, void *bytes, size_t length) {
    /* At the deadline, the message is to be about the missing ranks and not about the store. */
    double earliest_end = clock_now() + 1;
    for (size_t have = 0; have < length;) {
        fd_list none = {0};
        ssize_t got = socket_receive(self->fd, (char *)bytes + have, length - have, &none);
        if (got > 0) {
            have += (size_t)got;
            continue;
        }
        if (got != -EAGAIN) return fail_store(self, DDP_ERROR_SYSTEM, got ? (int)-got : ECONNRESET);
        if (waiter_expired(self->wait) && clock_now() > earliest_end) {
            return fail_store(self, DDP_ERROR_TIMEOUT, ETIMEDOUT);
        }
        struct pollfd watched = {.fd = self->fd, .events = POLLIN};
        ddp_status status = waiter_poll(self->wait, &watched, 1, CLOCK_TICK);
        if (status != DDP_OK) return status;
    }
    return DDP_OK;
}

ddp_status agent_store_open(const meeting *plan, waiter *wait, agent_store **opened) {
    agent_store *self = *opened = malloc(sizeof *self);
    if (!self) return status_fail_errno(ENOMEM, "Cannot join");
    *self = (agent_store){.plan = plan, .wait = wait, .fd = -1};
    resolver names = {0};
    ddp_status status = connect_by_deadline(self, &names);
    resolver_close(&names);
    if (status != DDP_OK) return status;
    const uint32_t number = VALIDATION_NUMBER;
    begin_request(self, QUERY_VALIDATE);
    put(self, &number, sizeof number);
    return send_request(self);
}

ddp_status agent_store_set(agent_store *self, const char *key, const wire_message *value) {
    begin_request(self, QUERY_SET);
    put_key(self, key);
    put_string(self, value->bytes, value->length);
    return send_request(self);
}

/* The store takes a GET of an absent key as an error. */
static ddp_status check_key(agent_store *self, const char *key, bool *exists) {
    const uint64_t key_count = 1;
    begin_request(self, QUERY_CHECK);
    put(self, &key_count, sizeof key_count);
    put_key(self, key);
    unsigned char answer = KEY_IS_ABSENT;
    ddp_status status = send_request(self);
    if (status == DDP_OK) status = receive(self, &answer, 1);
    *exists = answer == KEY_IS_READY;
    return answer <= KEY_IS_ABSENT ? status : fail_store(self, DDP_ERROR_SYSTEM, EPROTO);
}

ddp_status agent_store_get(agent_store *self, const char *key, wire_message *value) {
    value->length = 0;
    bool exists = false;
    ddp_status status = check_key(self, key, &exists);
    if (status != DDP_OK || !exists) return status;
    begin_request(self, QUERY_GET);
    put_key(self, key);
    uint64_t length = 0;
    status = send_request(self);
    if (status == DDP_OK) status = receive(self, &length, sizeof length);
    if (status != DDP_OK) return status;
    if (length > sizeof value->bytes) return fail_store(self, DDP_ERROR_SYSTEM, EPROTO);
    value->length = length;
    return receive(self, value->bytes, length);
}

void agent_store_close(agent_store *self) {
    if (self) socket_close(self->fd);
    free(self);
}
