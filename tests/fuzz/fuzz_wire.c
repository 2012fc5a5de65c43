/* One message, given to every reader and to every state of the handshake. */
#include <stdlib.h>
#include <string.h>

#include "base/limits.h"
#include "control/handshake.h"
#include "fuzz.h"

static void read_texts(const wire_message *message) {
    greeting hello;
    if (wire_read_greeting(message, &hello)) require_printable(hello.host);
    ddp_status status = DDP_OK;
    if (wire_read_failure(message, &status)) REQUIRE(status >= DDP_ERROR_ARGUMENT);
    require_fit_to_show(status);
    char late[32];
    if (wire_read_late(message, late, sizeof late)) require_printable(late);
    network_order order;
    bool relays = false;
    if (wire_read_network(message, &order, &relays)) require_printable(order.root.interfaces);
}

/* Whatever a reader accepts, its writer must be able to pass on. */
static void read_lists(const wire_message *message) {
    wire_message again;
    endpoint_list list;
    if (wire_read_endpoints(message, &list)) {
        wire_write_endpoints(&again, &list);
        REQUIRE(memcmp(again.bytes + WIRE_HEADER_BYTES, message->bytes + WIRE_HEADER_BYTES,
                       again.length - WIRE_HEADER_BYTES) == 0);
    }
    arrival news;
    if (wire_read_arrival(message, &news)) {
        REQUIRE(news.porter >= 0 && news.host_ranks >= 1 && news.host_ranks <= LIMIT_HOST_RANKS);
        wire_write_arrival(&again, &news);
        REQUIRE(memcmp(again.bytes + WIRE_HEADER_BYTES, message->bytes + WIRE_HEADER_BYTES,
                       again.length - WIRE_HEADER_BYTES) == 0);
    }
    job_member members[4] = {0};
    int port = 0;
    int count =
        wire_read_address(message, members, &port) ? 1 : wire_read_members(message, members, 4);
    if (count > 0) REQUIRE(wire_write_members(&again, members, count) > 0);
    for (int i = 0; i < 4; i++) free(members[i].address);
}

static void shake_hands(const wire_message *message) {
    for (handshake_state state = LISTENER_AWAITS_GREETING; state <= CALLER_AWAITS_PROOF; state++) {
        handshake side = {.state = state, .token = "a token that no seed has", .job = FUZZ_JOB};
        wire_message left = *message, reply;
        int error = handshake_take(&side, &left, &reply);
        REQUIRE(side.state != HANDSHAKE_DONE);
        wire_kind kind = error ? WIRE_INVALID : wire_kind_of(&left);
        bool is_harmless =
            state == CALLER_AWAITS_CHALLENGE && (kind == WIRE_REFUSAL || kind == WIRE_GREETING);
        REQUIRE(kind == WIRE_INVALID || is_harmless);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size > WIRE_CAPACITY) return 0;
    wire_message message = {.length = size};
    memcpy(message.bytes, data, size);
    REQUIRE(wire_expected_length(&message) <= WIRE_CAPACITY);
    read_texts(&message);
    read_lists(&message);
    shake_hands(&message);
    return 0;
}
