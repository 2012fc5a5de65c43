// Memory, and what the library does to the process that hosts it.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <random>

#include "core/harness.h"

namespace {

long entries_in(const char *folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
}

int mappings_of_ours() {
    std::ifstream maps("/proc/self/maps");
    int count = 0;
    for (std::string line; std::getline(maps, line);) count += contains(line, "memfd:libddp");
    return count;
}

TEST(Memory, BlocksAreZeroedAndApartHoweverTheyComeAndGo) {
    run_ranks(2, [](Comm &comm, int rank) {
        std::mt19937 common(1);
        std::mt19937 own(2 + rank);
        struct Block {
            std::unique_ptr<Buffer> buffer;
            size_t count;
            float value;
        };
        std::vector<Block> blocks(12);
        for (int round = 1; round <= 80; round++) {
            Block &block = blocks[own() % blocks.size()];
            block.buffer.reset();
            const size_t used = common() % (round % 8 ? 20000 : 1000000);
            block.count = used + own() % 3000;
            block.buffer = std::make_unique<Buffer>(comm, 4 * block.count, true);
            block.value = static_cast<float>(2 * round);
            auto *values = block.buffer->data<float>();
            ASSERT_EQ(std::count(values, values + block.count, 0), static_cast<long>(block.count));
            std::fill_n(values, block.count, block.value);
            std::fill_n(values, used, block.value / 2);
            REQUIRE_OK(sum(comm, values, used));
        }
        for (Block &block : blocks) {
            if (!block.buffer) continue;
            const float *values = block.buffer->data<float>();
            EXPECT_EQ(std::count(values, values + block.count, block.value),
                      static_cast<long>(block.count));
        }
    });
}

TEST(Memory, OnlyWhatWasAllocatedCanBeFreedAndOnlyOnce) {
    run_ranks(1, [](Comm &comm, int) {
        const Set set(comm, {10});
        void *data = nullptr;
        REQUIRE_OK(ddp_mem_alloc(comm, 0, nullptr, &data));
        for (void *wrong : {static_cast<void *>(&data), static_cast<void *>(set.data(0)),
                            static_cast<void *>(static_cast<char *>(data) + 1)}) {
            EXPECT_TRUE(fails_with(ddp_mem_free(wrong), DDP_ERROR_ARGUMENT, {"ddp_mem_alloc"}));
        }
        EXPECT_EQ(ddp_mem_free(data), DDP_OK);
        EXPECT_TRUE(fails_with(ddp_mem_free(data), DDP_ERROR_ARGUMENT, {"already freed"}));
    });
}

TEST(Memory, MoreThanTheMachineOrTheLimitsAllowIsRefused) {
    run_processes(1, [](int) {
        const rlimit limit = {16 << 20, 16 << 20};
        ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
        const Comm comm;
        void *data = nullptr;
        for (const size_t bytes : {size_t{1} << 46, SIZE_MAX}) {
            EXPECT_TRUE(fails_with(ddp_mem_alloc(comm, bytes, nullptr, &data), DDP_ERROR_RESOURCE,
                                   {std::to_string(bytes), "available"}));
        }
        EXPECT_TRUE(fails_with(ddp_mem_alloc(comm, 20 << 20, nullptr, &data), DDP_ERROR_RESOURCE,
                               {"ulimit -f"}));
        // The second fits only if the arena forgoes doubling.
        const Buffer first(comm, 10 << 20, true);
        const Buffer second(comm, 4 << 20, true);
    });
}

TEST(Memory, ACommitThatOneRankCannotAffordTellsTheOthersWhy) {
    run_processes(2, [](int rank) {
        const rlimit limit = {4 << 20, 4 << 20};
        if (rank == 1) ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
        const Comm comm;
        ddp_buckets *set = nullptr;
        REQUIRE_OK(ddp_buckets_create(comm, nullptr, &set));
        REQUIRE_OK(Set::declare(set, "large", 2 << 20, DDP_FLOAT32));
        EXPECT_TRUE(fails_with(ddp_buckets_commit(set),
                               rank ? DDP_ERROR_RESOURCE : DDP_ERROR_MISMATCH, {"ulimit -f"}));
        ddp_buckets_destroy(set);
    });
}

TEST(Guest, LeavesNoDescriptorThreadOrMappingBehind) {
    run_processes(2, [](int) {
        const auto use = [] {
            const Comm comm;
            const Set set(comm, {1000000});
            std::vector<float> values(100000);
            REQUIRE_OK(sum(comm, values.data(), values.size()));
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            EXPECT_GT(mappings_of_ours(), 0);
        };
        const long descriptors = entries_in("/proc/self/fd");
        const long threads = entries_in("/proc/self/task");
        for (int i = 0; i < 10; i++) use();
        EXPECT_EQ(entries_in("/proc/self/fd"), descriptors);
        EXPECT_EQ(mappings_of_ours(), 0);
        // A sanitizer adds one, and the kernel may list a joined thread for a moment.
        for (int i = 0; i < 1000 && entries_in("/proc/self/task") > threads + 1; i++) {
            sleep_seconds(0.005);
        }
        EXPECT_LE(entries_in("/proc/self/task"), threads + 1);
    });
}

TEST(Guest, ChangesNoSignalHandlerMaskOrVariable) {
    run_processes(2, [](int) {
        const auto snapshot = [] {
            std::vector<std::string> state;
            std::ifstream status("/proc/thread-self/status");
            for (std::string line; std::getline(status, line);) {
                if (line.rfind("SigBlk", 0) == 0) state.push_back(line);
            }
            for (int number = 1; number < 32; number++) {
                struct sigaction action{};
                sigaction(number, nullptr, &action);
                state.push_back(std::to_string(reinterpret_cast<uintptr_t>(action.sa_handler)));
            }
            for (char **entry = environ; *entry; entry++) state.emplace_back(*entry);
            return state;
        };
        const std::vector<std::string> before = snapshot();
        const Comm comm;
        REQUIRE_OK(barrier(comm));
        EXPECT_EQ(snapshot(), before);
    });
}

TEST(Guest, AForkedChildReadsButNeitherWritesNorCommunicates) {
    run_ranks(2, [](Comm &comm, int) {
        const Set set(comm, {50000});
        Buffer buffer(comm, 4, true);
        ddp_work *work = nullptr;
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        set.produce(0, 5);
        REQUIRE_OK(ddp_buckets_finish(set, &work));
        REQUIRE_OK(ddp_work_wait(work, -1));
        float *gradient = set.data(0);
        const long descriptors = entries_in("/proc/self/fd");

        const pid_t child = fork();
        if (child == 0) {
            EXPECT_EQ(gradient[49999], 5);
            gradient[49999] = *buffer.data<float>() = 6;
            EXPECT_EQ(entries_in("/proc/self/fd"), descriptors - 2);
            EXPECT_TRUE(fails_with(barrier(comm), DDP_ERROR_FORKED, {"ddp_barrier", "forked"}));
            EXPECT_EQ(ddp_work_wait(work, -1), DDP_ERROR_FORKED);
            EXPECT_EQ(ddp_work_release(work), DDP_ERROR_FORKED);
            EXPECT_EQ(ddp_buckets_begin(set, 1, 1, 1), DDP_ERROR_FORKED);
            EXPECT_EQ(ddp_buckets_destroy(set), DDP_ERROR_FORKED);
            EXPECT_EQ(ddp_mem_free(buffer.data()), DDP_ERROR_FORKED);
            EXPECT_EQ(ddp_comm_destroy(comm), DDP_ERROR_FORKED);
            _exit(0);
        }
        int status = -1;
        waitpid(child, &status, 0);
        EXPECT_EQ(status, 0);
        EXPECT_TRUE(set.holds(0, 5));
        EXPECT_EQ(*buffer.data<float>(), 0);
        ddp_work_release(work);
        if (ddp_comm_rank(comm) == 0) sleep_seconds(0.15); // long enough to be taken for dead
        EXPECT_EQ(barrier(comm), DDP_OK);
    });
}

} // namespace
