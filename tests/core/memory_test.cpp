// Where ddp_mem_alloc puts its blocks.
#include <map>
#include <random>

#include "core/harness.h"

namespace {

TEST(Memory, BlocksOfAnySizeFreedInAnyOrderNeverOverlapAndGapsAreUsedAgain) {
    run_ranks(1, [](Comm &comm, int) {
        std::mt19937 random(7);
        std::map<char *, size_t> live;
        std::set<char *> used;
        for (int i = 0; i < 3000; i++) {
            while (!live.empty() && (live.size() > 60 || random() % 3 == 0)) {
                const auto doomed = std::next(live.begin(), random() % live.size());
                REQUIRE_OK(ddp_mem_free(doomed->first));
                live.erase(doomed);
            }
            const size_t bytes = 1 + random() % (size_t{1} << (i % 100 ? 12 + random() % 5 : 22));
            void *data = nullptr;
            REQUIRE_OK(ddp_mem_alloc(comm, bytes, nullptr, &data));
            const auto [made, is_new] = live.emplace(static_cast<char *>(data), bytes);
            ASSERT_TRUE(is_new);
            if (made != live.begin())
                ASSERT_LE(std::prev(made)->first + std::prev(made)->second, made->first);
            if (std::next(made) != live.end())
                ASSERT_LE(made->first + bytes, std::next(made)->first);
            used.insert(made->first);
        }
        EXPECT_LT(used.size(), 600U);
    });
}

} // namespace
