/* The limit: the least that two ranks must do for an allreduce, with no checks, deadlines or
 * sleeping. Variants: "in-place" on shared memory, private buffers "staged" through a shared ring,
 * or a "socket" to the address in PROBE_ADDRESS. */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bfloat16.h"
#include "contender.h"
#include "team.h"

enum { SLOTS = 2, SLOT_BYTES = 128 << 10, LINE_BYTES = 64, AHEAD_BYTES = 2048 };

static enum { IN_PLACE, STAGED, SOCKET } way;
static char *shared;
static size_t shared_bytes;
static int connection = -1;

static void connect_ranks(void) {
    const char *host = getenv("PROBE_ADDRESS");
    struct sockaddr_in address = {.sin_family = AF_INET}, all[2];
    struct sockaddr *generic = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    int own = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    if (own < 0 || !host || inet_pton(AF_INET, host, &address.sin_addr) != 1)
        team_fail("no socket, or no PROBE_ADDRESS");
    if (team.rank == 0 &&
        (bind(own, generic, length) || listen(own, 1) || getsockname(own, generic, &length)))
        team_fail("cannot listen");
    team_allgather(&address, all, sizeof address);
    address = all[0];
    if (team.rank == 0) {
        connection = accept(own, NULL, NULL);
        close(own);
    } else if (connect(own, generic, length) == 0) {
        connection = own;
    }
    if (connection < 0) team_fail("cannot connect");
    setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
}

void contender_open(const char *variant) {
    if (team.ranks != 2) team_fail("the probes are for two ranks");
    way = strcmp(variant, "staged") == 0 ? STAGED : IN_PLACE;
    if (strcmp(variant, "socket") != 0) return;
    way = SOCKET;
    connect_ranks();
}

const char *contender_prepare(collective_call *call) {
    if (call->kind != ALLREDUCE) return "the probes only allreduce";
    shared_bytes = 2 * (way == IN_PLACE ? call_bytes(call) : (size_t)SLOTS * SLOT_BYTES);
    shared = team_map(shared_bytes);
    if (way == IN_PLACE) {
        call_place(call, shared + team.rank * shared_bytes / 2);
    } else {
        call_allocate_private(call);
    }
    return NULL;
}

static void add_into(void *restrict own, const void *restrict other, size_t bytes, bool bfloat16) {
    if (bfloat16) {
        bfloat16_add_into(own, other, bytes / 2);
        return;
    }
    for (size_t i = 0; i < bytes / 4; i++) ((float *)own)[i] += ((const float *)other)[i];
}

static void add_into_both(void *restrict own, void *restrict other, size_t bytes, bool bfloat16) {
    if (bfloat16) {
        bfloat16_pair *left = own, *right = other;
        for (size_t i = 0; i < bytes / 4; i++)
            left[i] = right[i] = bfloat16_pair_sum(left[i], right[i]);
    } else {
        float *left = own, *right = other;
        for (size_t i = 0; i < bytes / 4; i++) left[i] = right[i] = left[i] + right[i];
    }
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static char *slot_of(int rank, size_t slot) {
    return shared + ((size_t)rank * SLOTS + slot) * SLOT_BYTES;
}

static void reduce_in_place(char *data, size_t bytes, bool bfloat16) {
    char *other = shared + (1 - team.rank) * shared_bytes / 2;
    size_t middle = bytes / 2 / LINE_BYTES * LINE_BYTES;
    size_t first = team.rank == 0 ? 0 : middle, end = team.rank == 0 ? middle : bytes;
    team_meet();
    for (; first + AHEAD_BYTES < end; first += LINE_BYTES) {
        __builtin_prefetch(data + first + AHEAD_BYTES, 1);
        __builtin_prefetch(other + first + AHEAD_BYTES, 1);
        add_into_both(data + first, other + first, LINE_BYTES, bfloat16);
    }
    add_into_both(data + first, other + first, end - first, bfloat16);
    team_meet();
}

/* A rank refills a slot two meetings later, when the other has certainly read it. */
static void reduce_staged(char *data, size_t bytes, bool bfloat16) {
    static size_t slot;
    for (size_t done = 0; done < bytes; done += SLOT_BYTES) {
        size_t part = least(bytes - done, SLOT_BYTES);
        slot = (slot + 1) % SLOTS;
        memcpy(slot_of(team.rank, slot), data + done, part);
        team_meet();
        add_into(data + done, slot_of(1 - team.rank, slot), part, bfloat16);
    }
}

static size_t moved(ssize_t result) {
    if (result == 0 || (result < 0 && errno != EAGAIN)) team_fail("the connection broke");
    return result < 0 ? 0 : (size_t)result;
}

/* Each sends its whole buffer, and adds into the part that it has sent. */
static void reduce_by_socket(char *data, size_t bytes, bool bfloat16) {
    char *inbox = slot_of(team.rank, 0);
    size_t sent = 0, added = 0, got = 0;
    while (added < bytes) {
        if (sent < bytes) {
            size_t most = least(bytes - sent, SLOT_BYTES);
            sent += moved(send(connection, data + sent, most, MSG_DONTWAIT | MSG_NOSIGNAL));
        }
        size_t part = least(bytes - added, SLOT_BYTES);
        if (got < part) got += moved(recv(connection, inbox + got, part - got, MSG_DONTWAIT));
        if (got == part && sent >= added + part) {
            add_into(data + added, inbox, part, bfloat16);
            added += part;
            got = 0;
        }
    }
}

void contender_run(const collective_call *call) {
    static void (*const ways[])(char *, size_t, bool) = {
        [IN_PLACE] = reduce_in_place, [STAGED] = reduce_staged, [SOCKET] = reduce_by_socket};
    ways[way](call->out, call->out_bytes, call->is_bfloat16);
}

void contender_release(collective_call *call) {
    if (way != IN_PLACE) call_free_private(call);
    team_unmap(shared, shared_bytes);
}

void contender_close(void) {
    if (way == SOCKET) close(connection);
}
