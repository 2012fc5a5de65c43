// Steady training allocates nothing. This program replaces malloc, so it is built without
// sanitizers only.
#include <atomic>

#include "core/harness.h"

namespace {
std::atomic<long> allocations{0};
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
extern "C" {
void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *data, size_t bytes);

void *malloc(size_t bytes) {
    allocations++;
    return __libc_malloc(bytes);
}
void *calloc(size_t count, size_t size) {
    allocations++;
    return __libc_calloc(count, size);
}
void *realloc(void *data, size_t bytes) {
    allocations++;
    return __libc_realloc(data, bytes);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)

TEST(Allocation, NoneInAStepAfterTheFirst) {
    run_ranks(2, [](Comm &comm, int) {
        ddp_buckets_options options = Set::with_bucket_bytes(4096);
        options.on_bucket = [](void *, int32_t) {};
        const Set set(comm, {10, 50000, 1024}, options);
        std::vector<float> values(100000);
        const auto step = [&] {
            ddp_work *work = nullptr;
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            for (const int i : {1, 2}) set.produce(i, 1);
            REQUIRE_OK(ddp_buckets_finish(set, &work));
            REQUIRE_OK(wait_and_release(work));
            REQUIRE_OK(sum(comm, values.data(), values.size()));
        };
        const long at_start = allocations;
        step();
        const long after_first = allocations;
        for (int i = 0; i < 50; i++) step();
        EXPECT_GT(after_first, at_start); // the count does see the library's allocations
        EXPECT_EQ(allocations, after_first);
    });
}
