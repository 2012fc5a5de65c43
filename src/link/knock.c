#include "link/knock.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "control/network.h"

static bool is_taken(ip_address ip, int port) {
    endpoint at = endpoint_make(ip, port);
    int fd = socket(at.address.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0) return false;
    bool has_listener =
        bind(fd, (const struct sockaddr *)&at.address, at.length) != 0 && errno == EADDRINUSE;
    close(fd);
    return has_listener;
}

doorstep doorstep_find(const network_choice *network, int port) {
    doorstep found = {0};
    own_addresses own = {0};
    if (port == 0 || own_addresses_read(&own) != DDP_OK) return found;
    for (const own_address *each = own.at; !found.port && each < own.at + own.count; each++) {
        if (network_includes(network, each) && is_taken(each->ip, port)) {
            found = (doorstep){each->ip, (uint32_t)port};
        }
    }
    free(own.at);
    return found;
}

doorstep doorstep_of(const job_member *member) {
    doorstep found = {0};
    if (member->address_bytes < sizeof found) return found;
    memcpy(&found, (const char *)member->address + member->address_bytes - sizeof found,
           sizeof found);
    return found;
}

bool knock_is_possible(const job_member *member) { return doorstep_of(member).port != 0; }

static knock_result conclude(knock *self, int error) {
    knock_cancel(self);
    if (error == 0) return KNOCK_ANSWERED;
    return error == ECONNREFUSED ? KNOCK_REFUSED : KNOCK_FAILED;
}

knock_result knock_try(knock *self, const job_member *member) {
    if (!self->is_pending) {
        doorstep door = doorstep_of(member);
        endpoint at = endpoint_make(door.ip, (int)(door.port & UINT16_MAX));
        if (!door.port) return KNOCK_FAILED;
        int fd = socket_connect(&at);
        if (fd < 0) return conclude(self, -fd);
        *self = (knock){true, fd};
    }
    struct pollfd watched = {.fd = self->fd, .events = POLLOUT};
    if (poll(&watched, 1, 0) <= 0) return KNOCK_PENDING;
    return conclude(self, abs(socket_error(self->fd)));
}

void knock_cancel(knock *self) {
    if (self->is_pending) socket_close(self->fd);
    self->is_pending = false;
}
