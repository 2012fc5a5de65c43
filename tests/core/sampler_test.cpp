// The sampler at the C boundary. tests/python/test_sampler.py has its order and its quality.
#include <vector>

#include "core/harness.h"

namespace {

ddp_sampler sampler_of(uint64_t count) {
    ddp_sampler sampler{};
    sampler.struct_size = sizeof sampler;
    sampler.count = count;
    return sampler;
}

TEST(Sampler, ZeroMeansOneRankAndBatchesOfOne) {
    const ddp_sampler sampler = sampler_of(3);
    uint64_t steps = 0, index = 0;
    size_t count = 0;
    EXPECT_EQ(ddp_sampler_steps(&sampler, &steps), DDP_OK);
    EXPECT_EQ(ddp_sampler_batch(&sampler, 2, 0, &index, &count), DDP_OK);
    EXPECT_EQ((std::vector<uint64_t>{steps, count, index}), (std::vector<uint64_t>{3, 1, 2}));
}

TEST(Sampler, WritesTheFrozenOrderAndNothingBeyondIt) {
    ddp_sampler sampler = sampler_of(10);
    sampler.batch_size = SIZE_MAX;
    sampler.flags = DDP_SAMPLER_SHUFFLE;
    std::vector<uint64_t> indices(11, 99);
    size_t count = 0;
    EXPECT_EQ(ddp_sampler_batch(&sampler, 0, 0, indices.data(), &count), DDP_OK);
    EXPECT_EQ(indices, (std::vector<uint64_t>{9, 2, 3, 1, 0, 6, 7, 5, 4, 8, 99}));
}

TEST(Sampler, RefusesWhatItCannotServe) {
    ddp_sampler sampler = sampler_of(3);
    uint64_t value = 0;
    size_t count = 0;
    const auto names = [](ddp_status status, const char *part) {
        return fails_with(status, DDP_ERROR_ARGUMENT, {part});
    };
    EXPECT_TRUE(names(ddp_sampler_steps(nullptr, &value), "sampler is null"));
    EXPECT_TRUE(names(ddp_sampler_steps(&sampler, nullptr), "steps is null"));
    EXPECT_TRUE(names(ddp_sampler_batch(&sampler, 0, 0, nullptr, &count), "indices is null"));
    EXPECT_TRUE(names(ddp_sampler_batch(&sampler, 0, 0, &value, nullptr), "count is null"));
    sampler.ranks = -1;
    EXPECT_TRUE(names(ddp_sampler_steps(&sampler, &value), "ranks is -1"));
    sampler.flags = 4;
    EXPECT_TRUE(fails_with(ddp_sampler_steps(&sampler, &value), DDP_ERROR_UNSUPPORTED, {"0x4"}));
    sampler.struct_size = 0;
    EXPECT_TRUE(names(ddp_sampler_steps(&sampler, &value), "struct_size"));
}

} // namespace
