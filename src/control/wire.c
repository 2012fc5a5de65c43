#include "control/wire.h"

#include <stdlib.h>
#include <string.h>

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

static const unsigned char magic[8] = {0x89, 'l', 'i', 'b', 'd', 'd', 'p', '\n'};

enum { KIND_AT = 8, LENGTH_AT = 12 };

enum { MEMBER_BYTES = 16 + HOST_NAME_CAPACITY }; /* at most, without the address */

_Static_assert(WIRE_HEADER_BYTES + MEMBER_BYTES + NETWORK_ADDRESS_CAPACITY <= WIRE_CAPACITY &&
                   WIRE_HEADER_BYTES + 8 + MESSAGE_CAPACITY <= WIRE_CAPACITY,
               "the largest messages fit");

static void store_integer(unsigned char *at, uint64_t value, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) at[i] = (unsigned char)(value >> (8 * i));
}

static uint64_t load_integer(const unsigned char *at, size_t bytes) {
    uint64_t value = 0;
    for (size_t i = 0; i < bytes; i++) value |= (uint64_t)at[i] << (8 * i);
    return value;
}

size_t wire_expected_length(const wire_message *message) {
    size_t known = message->length < sizeof magic ? message->length : sizeof magic;
    if (memcmp(message->bytes, magic, known) != 0) return 0;
    if (message->length < WIRE_HEADER_BYTES) return WIRE_HEADER_BYTES;
    uint64_t length = WIRE_HEADER_BYTES + load_integer(message->bytes + LENGTH_AT, 4);
    return length <= WIRE_CAPACITY ? (size_t)length : 0;
}

wire_kind wire_kind_of(const wire_message *message) {
    if (message->length == 0 || wire_expected_length(message) != message->length) {
        return WIRE_INVALID;
    }
    uint64_t kind = load_integer(message->bytes + KIND_AT, 4);
    return kind < WIRE_KIND_COUNT ? (wire_kind)kind : WIRE_INVALID;
}

void wire_write_empty(wire_message *message, wire_kind kind) {
    memcpy(message->bytes, magic, sizeof magic);
    store_integer(message->bytes + KIND_AT, kind, 4);
    store_integer(message->bytes + LENGTH_AT, 0, 4);
    message->length = WIRE_HEADER_BYTES;
}

static unsigned char *extend(wire_message *message, size_t bytes) {
    message->length += bytes;
    store_integer(message->bytes + LENGTH_AT, message->length - WIRE_HEADER_BYTES, 4);
    return message->bytes + message->length - bytes;
}

static void put_int32(wire_message *message, int32_t value) {
    store_integer(extend(message, 4), (uint32_t)value, 4);
}

static void put_uint64(wire_message *message, uint64_t value) {
    store_integer(extend(message, 8), value, 8);
}

static void put_fixed(wire_message *message, const void *bytes, size_t length) {
    memcpy(extend(message, length), bytes, length);
}

static void put_bytes(wire_message *message, const void *bytes, size_t length) {
    put_int32(message, (int32_t)length);
    if (length > 0) put_fixed(message, bytes, length);
}

static void put_text(wire_message *message, const char *text) {
    put_bytes(message, text, strlen(text));
}

static void put_ip(wire_message *message, ip_address ip) {
    put_fixed(message, ip.bytes, sizeof ip.bytes);
}

/* Once a read runs past the end, `good` stays false and every value is zero or empty. */
typedef struct {
    const wire_message *message;
    size_t at;
    bool good;
} reader;

static reader start_reading(const wire_message *message, wire_kind kind) {
    return (reader){message, WIRE_HEADER_BYTES, wire_kind_of(message) == kind};
}

static const unsigned char *take(reader *from, size_t bytes) {
    from->good = from->good && bytes <= from->message->length - from->at;
    if (!from->good) return NULL;
    from->at += bytes;
    return from->message->bytes + from->at - bytes;
}

static uint64_t take_integer(reader *from, size_t bytes) {
    const unsigned char *at = take(from, bytes);
    return at ? load_integer(at, bytes) : 0;
}

static int32_t take_int32(reader *from) { return (int32_t)take_integer(from, 4); }

static uint64_t take_uint64(reader *from) { return take_integer(from, 8); }

static void take_text(reader *from, char *text, size_t capacity) {
    size_t length = (size_t)take_integer(from, 4);
    const unsigned char *at = take(from, length);
    text[0] = '\0';
    if (at) text_copy_printable(text, length < capacity ? length + 1 : capacity, (const char *)at);
}

static int32_t take_bounded(reader *from, int32_t least, int32_t most) {
    int32_t number = take_int32(from);
    from->good = from->good && number >= least && number <= most;
    return from->good ? number : 0;
}

static void take_fixed(reader *from, void *bytes, size_t length) {
    const unsigned char *at = take(from, length);
    memset(bytes, 0, length);
    if (at) memcpy(bytes, at, length);
}

static ip_address take_ip(reader *from) {
    ip_address ip;
    take_fixed(from, ip.bytes, sizeof ip.bytes);
    return ip;
}

static void take_address(reader *from, job_member *member) {
    size_t bytes = (size_t)take_bounded(from, 0, NETWORK_ADDRESS_CAPACITY);
    const unsigned char *at = take(from, bytes);
    if (!at || bytes == 0) return;
    free(member->address);
    member->address = malloc(bytes);
    member->address_bytes = bytes;
    from->good = member->address != NULL;
    if (from->good) memcpy(member->address, at, bytes);
}

void wire_write_greeting(wire_message *message, const greeting *hello) {
    wire_write_empty(message, WIRE_GREETING);
    put_int32(message, hello->version);
    put_uint64(message, hello->job);
    put_int32(message, hello->rank);
    put_int32(message, hello->size);
    put_int32(message, hello->pid);
    put_text(message, hello->host);
    put_uint64(message, hello->nonce);
    put_int32(message, hello->spawner);
    put_uint64(message, hello->unreachable);
    put_int32(message, (int32_t)hello->algorithm);
    put_uint64(message, hello->bucket_bytes);
    put_uint64(message, hello->thresholds);
}

bool wire_read_greeting(const wire_message *message, greeting *hello) {
    reader from = start_reading(message, WIRE_GREETING);
    *hello = (greeting){.version = take_int32(&from)};
    hello->job = take_uint64(&from);
    hello->rank = take_int32(&from);
    hello->size = take_int32(&from);
    hello->pid = take_int32(&from);
    take_text(&from, hello->host, sizeof hello->host);
    hello->nonce = take_uint64(&from);
    if (hello->version != WIRE_VERSION) return from.good;
    hello->spawner = take_int32(&from);
    hello->unreachable = take_uint64(&from);
    hello->algorithm = (algorithm_choice)take_bounded(&from, ALGORITHM_AUTO, ALGORITHM_BANDWIDTH);
    hello->bucket_bytes = take_uint64(&from);
    hello->thresholds = take_uint64(&from);
    return from.good;
}

void wire_write_challenge(wire_message *message, uint64_t job_number, const wire_nonce *number) {
    wire_write_number(message, WIRE_CHALLENGE, job_number);
    put_fixed(message, number->bytes, NONCE_BYTES);
}

bool wire_read_challenge(const wire_message *message, uint64_t *job_number, wire_nonce *number) {
    reader from = start_reading(message, WIRE_CHALLENGE);
    *job_number = take_uint64(&from);
    take_fixed(&from, number->bytes, NONCE_BYTES);
    return from.good;
}

void wire_write_proof(wire_message *message, const wire_nonce *number, const digest *signature) {
    wire_write_empty(message, WIRE_PROOF);
    put_fixed(message, number->bytes, NONCE_BYTES);
    put_fixed(message, signature->bytes, DIGEST_BYTES);
}

bool wire_read_proof(const wire_message *message, wire_nonce *number, digest *signature) {
    reader from = start_reading(message, WIRE_PROOF);
    take_fixed(&from, number->bytes, NONCE_BYTES);
    take_fixed(&from, signature->bytes, DIGEST_BYTES);
    return from.good;
}

void wire_write_failure(wire_message *message, ddp_status status, const char *text) {
    wire_write_empty(message, WIRE_FAILURE);
    put_int32(message, status);
    put_text(message, text);
}

void wire_write_refusal(wire_message *message, ddp_status status, const char *text) {
    wire_write_failure(message, status, text);
    store_integer(message->bytes + KIND_AT, WIRE_REFUSAL, 4);
}

bool wire_read_failure(const wire_message *message, ddp_status *status) {
    reader from = start_reading(message, WIRE_FAILURE);
    from.good |= wire_kind_of(message) == WIRE_REFUSAL;
    ddp_status sent = take_int32(&from);
    char text[MESSAGE_CAPACITY];
    take_text(&from, text, sizeof text);
    if (!from.good || sent < DDP_ERROR_ARGUMENT) return false;
    *status = status_fail(sent, "%s", text);
    return true;
}

void wire_write_number(wire_message *message, wire_kind kind, uint64_t number) {
    wire_write_empty(message, kind);
    put_uint64(message, number);
}

bool wire_read_number(const wire_message *message, wire_kind kind, uint64_t *number) {
    reader from = start_reading(message, kind);
    *number = take_uint64(&from);
    return from.good;
}

void wire_write_late(wire_message *message, const char *ranks) {
    wire_write_empty(message, WIRE_LATE);
    put_text(message, ranks);
}

bool wire_read_late(const wire_message *message, char *ranks, size_t capacity) {
    reader from = start_reading(message, WIRE_LATE);
    take_text(&from, ranks, capacity);
    return from.good;
}

void wire_write_endpoints(wire_message *message, const endpoint_list *list) {
    wire_write_empty(message, WIRE_ENDPOINTS);
    put_int32(message, list->count);
    for (int i = 0; i < list->count; i++) {
        put_ip(message, endpoint_ip(&list->at[i]));
        put_int32(message, endpoint_port(&list->at[i]));
    }
}

bool wire_read_endpoints(const wire_message *message, endpoint_list *list) {
    reader from = start_reading(message, WIRE_ENDPOINTS);
    list->count = take_bounded(&from, 1, IP_MOST_ENDPOINTS);
    for (int i = 0; i < list->count; i++) {
        ip_address ip = take_ip(&from);
        list->at[i] = endpoint_make(ip, take_bounded(&from, 1, 65535));
    }
    return from.good;
}

void wire_write_arrival(wire_message *message, const arrival *news) {
    wire_write_empty(message, WIRE_ARRIVAL);
    put_int32(message, news->porter);
    put_int32(message, news->host_ranks);
    put_int32(message, news->offer.families);
    put_int32(message, (int32_t)news->offer.transport);
    put_int32(message, news->offer.has_rdma);
    put_int32(message, news->offer.route_count);
    for (int i = 0; i < news->offer.route_count; i++) {
        put_ip(message, news->offer.routes[i].theirs);
        put_int32(message, news->offer.routes[i].families);
    }
}

bool wire_read_arrival(const wire_message *message, arrival *news) {
    reader from = start_reading(message, WIRE_ARRIVAL);
    *news = (arrival){.porter = take_bounded(&from, 0, LIMIT_RANKS - 1)};
    news->host_ranks = take_bounded(&from, 1, LIMIT_HOST_RANKS);
    news->offer.families = take_bounded(&from, 1, FAMILY_ANY);
    news->offer.transport = (transport_choice)take_bounded(&from, TRANSPORT_AUTO, TRANSPORT_UCX);
    news->offer.has_rdma = take_bounded(&from, 0, 1);
    news->offer.route_count = take_bounded(&from, 0, NETWORK_MOST_ROUTES);
    for (int i = 0; i < news->offer.route_count; i++) {
        news->offer.routes[i].theirs = take_ip(&from);
        news->offer.routes[i].families = take_bounded(&from, 1, FAMILY_ANY);
    }
    return from.good;
}

void wire_write_network(wire_message *message, const network_order *order, bool relays) {
    wire_write_empty(message, WIRE_NETWORK);
    put_int32(message, order->is_one_machine);
    put_ip(message, order->shared);
    put_text(message, order->root.interfaces);
    put_int32(message, order->root.is_ipv6);
    put_int32(message, order->root.uses_ucx);
    put_int32(message, relays);
}

bool wire_read_network(const wire_message *message, network_order *order, bool *relays) {
    reader from = start_reading(message, WIRE_NETWORK);
    order->is_one_machine = take_int32(&from) != 0;
    order->shared = take_ip(&from);
    take_text(&from, order->root.interfaces, sizeof order->root.interfaces);
    order->root.is_ipv6 = take_int32(&from) != 0;
    order->root.uses_ucx = take_int32(&from) != 0;
    *relays = take_int32(&from) != 0;
    return from.good;
}

void wire_write_address(wire_message *message, const job_member *member, int relay_port) {
    wire_write_empty(message, WIRE_ADDRESS);
    put_bytes(message, member->address, member->address_bytes);
    put_int32(message, relay_port);
}

bool wire_read_address(const wire_message *message, job_member *member, int *relay_port) {
    reader from = start_reading(message, WIRE_ADDRESS);
    take_address(&from, member);
    *relay_port = take_bounded(&from, 0, 65535);
    return from.good && member->address;
}

int wire_write_members(wire_message *message, const job_member *members, int count) {
    wire_write_empty(message, WIRE_MEMBERS);
    int taken = 0;
    for (; taken < count; taken++) {
        const job_member *next = &members[taken];
        if (message->length + MEMBER_BYTES + next->address_bytes > WIRE_CAPACITY) break;
        put_int32(message, next->pid);
        put_text(message, next->host);
        put_int32(message, next->host_id);
        put_bytes(message, next->address, next->address_bytes);
    }
    return taken;
}

int wire_read_members(const wire_message *message, job_member *members, int count) {
    reader from = start_reading(message, WIRE_MEMBERS);
    int taken = 0;
    for (; taken < count && from.good && from.at < message->length; taken++) {
        job_member *next = &members[taken];
        next->pid = take_int32(&from);
        take_text(&from, next->host, sizeof next->host);
        next->host_id = take_bounded(&from, 0, LIMIT_RANKS - 1);
        take_address(&from, next);
    }
    return from.good && from.at == message->length ? taken : 0;
}
