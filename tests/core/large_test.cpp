// Counts beyond 2^31. Needs 5 GiB of memory, and is built without sanitizers only.
#include <cstring>

#include "core/harness.h"

namespace {

constexpr size_t count = (size_t{1} << 31) + 4099;

// Its period of 251 is prime, so that a wrapped or shifted offset shows.
std::vector<unsigned char> pattern(int factor) {
    std::vector<unsigned char> block(size_t{251} * 4096);
    for (size_t i = 0; i < block.size(); i++) block[i] = i % 251 * factor;
    return block;
}

void fill(unsigned char *data, int factor) {
    const std::vector<unsigned char> block = pattern(factor);
    for (size_t at = 0; at < count; at += block.size()) {
        std::memcpy(data + at, block.data(), std::min(block.size(), count - at));
    }
}

bool holds(const unsigned char *data, int factor) {
    const std::vector<unsigned char> block = pattern(factor);
    for (size_t at = 0; at < count; at += block.size()) {
        if (std::memcmp(data + at, block.data(), std::min(block.size(), count - at)) != 0) {
            return false;
        }
    }
    return true;
}

TEST(Large, CountsBeyondTwoToTheThirtyOne) {
    run_ranks(2, [](Comm &comm, int rank) {
        Buffer buffer(comm, count, rank == 0);
        unsigned char *data = buffer.data();
        fill(data, rank + 1);
        REQUIRE_OK(ddp_allreduce(comm, data, data, count, DDP_UINT8, DDP_SUM, nullptr, nullptr));
        EXPECT_TRUE(holds(data, 3));
        if (rank == 0) fill(data, 7);
        REQUIRE_OK(ddp_broadcast(comm, data, data, count, DDP_UINT8, 0, nullptr, nullptr));
        EXPECT_TRUE(holds(data, 7));
    });
}

} // namespace
