#include "control/wire.h"

#include <string.h>

#include "base/status.h"
#include "base/text.h"

static const unsigned char magic[8] = {0x89, 'l', 'i', 'b', 'd', 'd', 'p', '\n'};

enum { KIND_AT = 8, LENGTH_AT = 12 };

_Static_assert(WIRE_HEADER_BYTES + SOCKET_MOST_FDS * (8 + HOST_NAME_CAPACITY) <= WIRE_CAPACITY &&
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
    return kind <= WIRE_DONE ? (wire_kind)kind : WIRE_INVALID;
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

static void put_text(wire_message *message, const char *text) {
    size_t length = strlen(text);
    put_int32(message, (int32_t)length);
    memcpy(extend(message, length), text, length);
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
    return from.good;
}

void wire_write_failure(wire_message *message, ddp_status status, const char *text) {
    wire_write_empty(message, WIRE_FAILURE);
    put_int32(message, status);
    put_text(message, text);
}

bool wire_read_failure(const wire_message *message, ddp_status *status) {
    reader from = start_reading(message, WIRE_FAILURE);
    ddp_status sent = take_int32(&from);
    char text[MESSAGE_CAPACITY];
    take_text(&from, text, sizeof text);
    if (!from.good || sent < DDP_ERROR_ARGUMENT) return false;
    *status = status_fail(sent, "%s", text);
    return true;
}

void wire_write_location(wire_message *message, uint64_t location) {
    wire_write_empty(message, WIRE_LOCATION);
    put_uint64(message, location);
}

bool wire_read_location(const wire_message *message, uint64_t *location) {
    reader from = start_reading(message, WIRE_LOCATION);
    *location = take_uint64(&from);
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

void wire_write_members(wire_message *message, const job_member *members, int count) {
    wire_write_empty(message, WIRE_MEMBERS);
    for (int i = 0; i < count; i++) {
        put_int32(message, members[i].pid);
        put_text(message, members[i].host);
    }
}

bool wire_read_members(const wire_message *message, job_member *members, int count) {
    reader from = start_reading(message, WIRE_MEMBERS);
    for (int i = 0; i < count; i++) {
        members[i].pid = take_int32(&from);
        take_text(&from, members[i].host, sizeof members[i].host);
    }
    return from.good && from.at == message->length;
}
