// Steady work across hosts allocates nothing in libddp's own code, which is told from UCX's by the
// caller's address. This program replaces malloc, so it is built without sanitizers only.
#include <link.h>

#include <atomic>

#include "core/trial.h"

namespace {

std::atomic<long> allocations{0};
uintptr_t library_start = 0;
uintptr_t library_end = 0;

void count_if_ours(const void *caller) {
    const auto address = reinterpret_cast<uintptr_t>(caller);
    if (address >= library_start && address < library_end) allocations++;
}

int find_library(dl_phdr_info *object, size_t, void *) {
    if (!contains(object->dlpi_name, "/libddp.so")) return 0;
    library_start = object->dlpi_addr;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const auto &segment = object->dlpi_phdr[i];
        library_end = std::max(library_end, library_start + segment.p_vaddr + segment.p_memsz);
    }
    return 1;
}

} // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
extern "C" {
void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *data, size_t bytes);
void *__libc_memalign(size_t alignment, size_t bytes);

void *malloc(size_t bytes) {
    count_if_ours(__builtin_return_address(0));
    return __libc_malloc(bytes);
}
void *calloc(size_t count, size_t size) {
    count_if_ours(__builtin_return_address(0));
    return __libc_calloc(count, size);
}
void *realloc(void *data, size_t bytes) {
    count_if_ours(__builtin_return_address(0));
    return __libc_realloc(data, bytes);
}
void *aligned_alloc(size_t alignment, size_t bytes) {
    count_if_ours(__builtin_return_address(0));
    return __libc_memalign(alignment, bytes);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)

class Allocation : public LayoutTest {};
INSTANTIATE_LAYOUTS(Allocation, "aa", "ab", "aabb");

TEST_P(Allocation, NoneInASteadyStep) {
    ASSERT_EQ(dl_iterate_phdr(find_library, nullptr), 1);
    run([](OwnedComm &comm, int rank) {
        const Set set(comm, {10, 300000, 1024});
        const Group group(comm);
        Trials trials;
        for (int kind = 0; kind < KIND_COUNT; kind++) {
            const size_t count = kind % 2 ? 10 : 20000;
            trials.push_back(std::make_unique<Trial>(comm, Plan{static_cast<Kind>(kind), count}));
        }
        const Bytes sent(100000);
        Bytes got(sent.size());
        const auto step = [&] {
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            for (const int i : {1, 2}) set.produce(i, 1);
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            for (const auto &trial : trials) REQUIRE_OK(trial->submit());
            REQUIRE_OK(ddp_send(comm, sent.data(), sent.size(), DDP_UINT8, (rank + 1) % size(), 0,
                                group.options(), nullptr));
            REQUIRE_OK(ddp_recv(comm, got.data(), got.size(), DDP_UINT8, DDP_ANY_RANK, 0, nullptr,
                                group.options(), nullptr));
            REQUIRE_OK(group.submit());
        };
        for (int i = 0; i < 20; i++) step();
        const long when_warm = allocations;
        for (int i = 0; i < 100; i++) step();
        EXPECT_GT(when_warm, 0); // the count does see the library's allocations
        // A pool may still grow when the ranks' timing leaves more messages early than ever before.
        EXPECT_LT(allocations - when_warm, 20);
    });
}
