// The bytes that every version must agree on, and peers' bytes that must not be trusted.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

extern "C" {
#include "base/limits.h"
#include "base/status.h"
#include "control/handout.h"
#include "control/wire.h"
}

namespace {

using namespace std::string_literals;

std::string bytes_of(const wire_message &message) {
    return {reinterpret_cast<const char *>(message.bytes), message.length};
}

const greeting sample = {
    WIRE_VERSION, 0x0807060504030201, 3, 4, 0x1234, "node", 9, 5, 6, ALGORITHM_LATENCY, 7, 8};

TEST(Wire, TheFixedPartsKeepTheirBytes) {
    wire_message message;
    greeting hello = sample;
    hello.version = 0x010203;
    wire_write_greeting(&message, &hello);
    EXPECT_EQ(bytes_of(message).substr(0, 12), "\x89libddp\n\1\0\0\0"s);
    EXPECT_EQ(bytes_of(message).substr(16, 40), "\3\2\1\0"
                                                "\1\2\3\4\5\6\7\x08"
                                                "\3\0\0\0\4\0\0\0\x34\x12\0\0"
                                                "\4\0\0\0node"
                                                "\x09\0\0\0\0\0\0\0"s);
    wire_write_failure(&message, DDP_ERROR_MISMATCH, "no");
    EXPECT_EQ(bytes_of(message), "\x89libddp\n\2\0\0\0\x0a\0\0\0\x0b\0\0\0\2\0\0\0no"s);
    wire_write_number(&message, WIRE_LOCATION, 0x0102);
    EXPECT_EQ(bytes_of(message), "\x89libddp\n\3\0\0\0\x08\0\0\0\2\1\0\0\0\0\0\0"s);
}

TEST(Wire, EveryTruncatedGreetingIsRefused) {
    wire_message whole;
    wire_write_greeting(&whole, &sample);
    greeting hello;
    ASSERT_TRUE(wire_read_greeting(&whole, &hello));
    EXPECT_EQ(hello.unreachable, sample.unreachable);
    for (size_t length = 0; length < whole.length; length++) {
        wire_message cut = whole;
        cut.length = length;
        EXPECT_FALSE(wire_read_greeting(&cut, &hello)) << length;
        cut.bytes[12] = static_cast<unsigned char>(length - WIRE_HEADER_BYTES);
        EXPECT_FALSE(wire_read_greeting(&cut, &hello)) << length;
    }
}

TEST(Wire, AFailureCannotClaimSuccess) {
    for (const ddp_status claimed : {-1, int{DDP_OK}, int{DDP_PENDING}}) {
        wire_message message;
        wire_write_failure(&message, claimed, "text");
        ddp_status status = DDP_ERROR_STATE;
        EXPECT_FALSE(wire_read_failure(&message, &status));
        EXPECT_EQ(status, DDP_ERROR_STATE);
    }
}

TEST(Wire, AListOfMembersMustFormHosts) {
    const auto is_sound = [](const std::vector<int> &hosts, bool has_network,
                             int without_address = -1) {
        std::vector<job_member> members(hosts.size());
        for (size_t rank = 0; rank < hosts.size(); rank++) {
            members[rank].host_id = hosts[rank];
            if (static_cast<int>(rank) != without_address) members[rank].address = &members;
        }
        return handout_is_sound(members.data(), static_cast<int>(hosts.size()), has_network);
    };
    EXPECT_TRUE(is_sound({0, 1, 0, 1}, true));
    EXPECT_TRUE(is_sound({0, 0}, false, 1));
    EXPECT_FALSE(is_sound({0, 9000}, true));
    EXPECT_FALSE(is_sound({0, 0, 1}, true));
    EXPECT_FALSE(is_sound({0, 1}, false));
    EXPECT_FALSE(is_sound({0, 1}, true, 1));
    EXPECT_FALSE(is_sound(std::vector<int>(LIMIT_HOST_RANKS + 1), false));
}

TEST(Wire, DamagedMessagesGiveOnlyPrintableBoundedText) {
    std::mt19937 random(11);
    int accepted = 0;
    for (int round = 0; round < 20000; round++) {
        wire_message message;
        job_member members[2] = {{1, "first", 0, -1, nullptr, 0}, {2, "second", 0, -1, nullptr, 0}};
        wire_write_members(&message, members, 2);
        if (round % 2) wire_write_failure(&message, 9, std::string(300, 'x').c_str());
        for (int i = 0; i < 2; i++) message.bytes[random() % message.length] = random();

        ddp_status status = DDP_OK;
        std::string text;
        const int count = wire_read_members(&message, members, 2);
        for (const job_member &member : members) free(member.address);
        if (count > 0) {
            text = std::string(members[0].host) + members[1].host;
        } else if (wire_read_failure(&message, &status)) {
            text = status_message();
        } else {
            continue;
        }
        accepted++;
        ASSERT_LE(text.size(), message.length - WIRE_HEADER_BYTES - 8);
        ASSERT_TRUE(std::none_of(text.begin(), text.end(), [](unsigned char c) { return c < 32; }));
    }
    EXPECT_GT(accepted, 1000);
}

} // namespace
