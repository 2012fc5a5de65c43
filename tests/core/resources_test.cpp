// What a job costs in threads, descriptors, memory and bytes between hosts, and what it needs.
#include <cstring>
#include <filesystem>
#include <fstream>

#include "core/trial.h"

namespace {

// Sanitizers keep freed memory, and add mappings and shadow of their own.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool is_sanitized = true;
#else
constexpr bool is_sanitized = false;
#endif

long entries_in(const char *folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
}

long descriptors() { return entries_in("/proc/self/fd"); }

long mappings() {
    std::ifstream maps("/proc/self/maps");
    long count = 0;
    for (std::string line; std::getline(maps, line);) {
        count += !is_sanitized || contains(line, "memfd:");
    }
    return count;
}

// A line of /proc/self/status, such as "VmRSS:", in bytes.
long memory(const std::string &name) {
    std::ifstream status("/proc/self/status");
    std::string word;
    while (status >> word && word != name) continue;
    long kibibytes = 0;
    EXPECT_TRUE(status >> kibibytes);
    return kibibytes << 10;
}

void expect_growth_below(long bytes, const std::function<void()> &action) {
    const long before = memory("VmRSS:");
    action();
    if (!is_sanitized) EXPECT_LT(memory("VmHWM:") - before, bytes);
}

class Resources : public LayoutTest {};
INSTANTIATE_LAYOUTS(Resources, "aa", "aabb");

TEST_P(Resources, AThousandCommunicatorsAddNoThreadDescriptorOrMapping) {
    run([](OwnedComm &comm, int rank) {
        const auto use = [](ddp_comm *used, size_t count) {
            std::vector<float> values(count, 1);
            REQUIRE_OK(sum(used, values.data(), count));
            EXPECT_EQ(values.back(), ddp_comm_size(used));
        };
        std::vector<OwnedComm> made;
        made.reserve(1000);
        run_every_kind(comm, 100000, 1);
        use(duplicate(comm), 20000);
        REQUIRE_OK(barrier(comm));
        const long before[] = {entries_in("/proc/self/task"), descriptors(), mappings()};
        for (int i = 0; i < 1000; i++) {
            made.push_back(i % 2 ? duplicate(comm) : subset(comm, {rank & ~1, rank | 1}));
            use(made.back(), i % 10 < 2 ? 20000 : 1);
        }
        EXPECT_EQ(entries_in("/proc/self/task"), before[0]);
        EXPECT_EQ(descriptors(), before[1]);
        EXPECT_EQ(mappings(), before[2]);
        for (int i = 0; i < 1000; i += 37) use(made[i], 1);
    });
}

TEST_P(Resources, AThousandCyclesOfCreateAndDestroyKeepMemoryFlat) {
    run([](OwnedComm &comm, int rank) {
        const auto cycle = [&](int times) {
            for (int i = 0; i < times; i++) {
                const OwnedComm made =
                    i % 2 ? duplicate(comm) : subset(comm, {rank & ~1, rank | 1});
                std::vector<float> values(i % 10 < 2 ? 20000 : 1);
                REQUIRE_OK(sum(made, values.data(), values.size()));
            }
        };
        cycle(300);
        const long before = memory("VmRSS:");
        cycle(1000);
        if (!is_sanitized) EXPECT_LT(memory("VmRSS:") - before, 1 << 20);
    });
}

class Scratch : public LayoutTest {};
INSTANTIATE_LAYOUTS(Scratch, "aa", "ab", "ab_latency", "aab");

TEST_P(Scratch, StaysUnder64MiBWhateverTheMessageSize) {
    run([](OwnedComm &comm, int rank) {
        const size_t count = is_sanitized ? 3 << 20 : 36 << 20;
        std::vector<int32_t> values(count, 1);
        int32_t *all = values.data();
        const size_t each = count / size();
        expect_growth_below(64 << 20, [&] {
            REQUIRE_OK(ddp_allreduce(comm, all, all, count, DDP_INT32, DDP_SUM, nullptr, nullptr));
            REQUIRE_OK(ddp_reduce_scatter(comm, all, all + rank * each, each, DDP_INT32, DDP_SUM,
                                          nullptr, nullptr));
            REQUIRE_OK(
                ddp_allgather(comm, all + rank * each, all, each, DDP_INT32, nullptr, nullptr));
            REQUIRE_OK(ddp_reduce(comm, all, all, count, DDP_INT32, DDP_SUM, 1, nullptr, nullptr));
            REQUIRE_OK(ddp_broadcast(comm, all, all, count, DDP_INT32, 1, nullptr, nullptr));
        });
        for (size_t i = 0; i < count; i += 1009) ASSERT_EQ(values[i], size() * size() * size());
    });
}

class EagerSender : public LayoutTest {};
INSTANTIATE_LAYOUTS(EagerSender, "aa", "ab");

TEST_P(EagerSender, FarAheadOfItsReceiverTakesBoundedMemory) {
    run([](OwnedComm &comm, int rank) {
        for (const size_t bytes : {4000, 60000}) {
            const size_t messages = (is_sanitized ? 8 << 20 : 100 << 20) / bytes;
            Bytes message(bytes);
            expect_growth_below(64 << 20, [&] {
                // The receiver keeps the library busy, so all that is sent can come in.
                Bytes last(1);
                ddp_work *work = nullptr;
                if (rank == 1) REQUIRE_OK(recv_bytes(comm, last, 0, 1, &work));
                if (rank == 1) ddp_work_wait(work, 0.7);
                for (size_t i = 0; i < messages; i++) {
                    if (rank == 0) std::memcpy(&message[bytes - sizeof i], &i, sizeof i);
                    REQUIRE_OK(rank ? recv_bytes(comm, message, 0, 0)
                                    : send_bytes(comm, message, 1, 0));
                    ASSERT_EQ(std::memcmp(&message[bytes - sizeof i], &i, sizeof i), 0);
                }
                REQUIRE_OK(rank ? wait_and_release(work) : send_bytes(comm, last, 1, 1));
            });
        }
    });
}

TEST(Network, ConnectionsOpenWhenTheyAreFirstNeeded) {
    const Latch have_counted(8);
    run_layout("abcdefgh", [&](OwnedComm &comm, int) {
        const long after_create = descriptors();
        have_counted.count_down();
        have_counted.wait();
        Trial(comm, {ALLTOALL, 100000}).run();
        // Create may itself have needed a tree's three of the seven peers.
        EXPECT_GE(descriptors() - after_create, 4);
        REQUIRE_OK(barrier(comm));
    });
}

TEST(Network, DestroyLeavesNoDescriptorOrThreadBehind) {
    run_processes(3, [](int) {
        simulate_hosts(2);
        run_every_kind(create(), 100000, 1);
        const long before[] = {entries_in("/proc/self/task"), descriptors()};
        for (int i = 0; i < 3; i++) run_every_kind(duplicate(create()), 100000, 1);
        EXPECT_EQ(entries_in("/proc/self/task"), before[0]);
        EXPECT_EQ(descriptors(), before[1]);
    });
}

class Traffic : public LayoutTest {};
INSTANTIATE_LAYOUTS(Traffic, "aaaa", "aabb", "abab");

// Of two hosts, each must hear a whole buffer's worth from the other.
TEST_P(Traffic, BetweenTwoHostsIsWithinFivePercentOfTheMinimum) {
    run([](OwnedComm &comm, int) {
        const auto expect_traffic = [&](const char *name, size_t least,
                                        const std::function<void()> &action) {
            const ddp_counters before = counters_of(comm);
            REQUIRE_OK(barrier(comm));
            action();
            const ddp_counters after = counters_of(comm);
            uint64_t bytes[] = {after.network_bytes_sent - before.network_bytes_sent,
                                after.network_bytes_received - before.network_bytes_received};
            REQUIRE_OK(ddp_allreduce(comm, bytes, bytes, 2, DDP_INT64, DDP_SUM, nullptr, nullptr));
            if (ddp_comm_host(comm, 3) == 0) least = 0;
            for (const uint64_t total : bytes) {
                EXPECT_GE(total, least) << name;
                EXPECT_LE(total, least + least / 20) << name;
            }
        };
        for (const size_t bytes : {1 << 20, 8 << 20}) {
            const auto trial = [&](Plan plan) {
                return [&comm, plan] { Trial(comm, plan).run(); };
            };
            expect_traffic("allreduce", 2 * bytes, trial({ALLREDUCE, bytes / 4}));
            expect_traffic("bfloat16", 2 * bytes, trial({ALLREDUCE, bytes / 2, DDP_BFLOAT16}));
            expect_traffic("broadcast", bytes, trial({BROADCAST, bytes / 4}));
            expect_traffic("reduce", bytes, trial({REDUCE, bytes / 4}));
            expect_traffic("allgather", bytes, trial({ALLGATHER, bytes / 16}));
            expect_traffic("reduce_scatter", bytes, trial({REDUCE_SCATTER, bytes / 16}));
            const Set set(comm, {bytes / 4});
            expect_traffic("bucket", 2 * bytes, [&] {
                REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
                set.produce(0, 1);
                REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            });
        }
    });
}

TEST(Needs, WithoutUcxSeveralHostsWorkUnlessItIsAskedFor) {
    for (const bool is_asked_for : {false, true}) {
        run_processes(3, [&](int rank) {
            simulate_hosts(2);
            setenv("LIBDDP_TRANSPORT", is_asked_for && rank == 1 ? "ucx" : "auto", 1);
            auto info = sized<ddp_info>();
            REQUIRE_OK(ddp_get_info(&info));
            EXPECT_TRUE(info.capabilities & DDP_CAPABILITY_UCX);
            setenv("LIBDDP_UCX_LIBRARY", "/nowhere/libucp.so.0", 1);
            REQUIRE_OK(ddp_get_info(&info));
            EXPECT_FALSE(info.capabilities & DDP_CAPABILITY_UCX);
            if (!is_asked_for) return run_every_kind(create(), 1000, 1);
            ddp_comm *comm = nullptr;
            EXPECT_TRUE(fails_with(ddp_comm_create(nullptr, &comm), DDP_ERROR_SETTING,
                                   {"UCX", "/nowhere/libucp.so.0", "nstall"}));
        });
    }
}

TEST(Needs, OneRankWithoutUcxIsNamedToTheOthers) {
    run_processes(3, [](int rank) {
        simulate_hosts(2);
        setenv("LIBDDP_TRANSPORT", "ucx", 1);
        if (rank == 2) setenv("LIBDDP_UCX_LIBRARY", "/nowhere/libucp.so.0", 1);
        ddp_comm *comm = nullptr;
        EXPECT_NE(ddp_comm_create(nullptr, &comm), DDP_OK);
        EXPECT_PRED2(contains, ddp_last_error(), "UCX");
        if (rank != 2) EXPECT_PRED2(contains, ddp_last_error(), "ank 2");
    });
}

TEST(Needs, RanksThatAskForDifferentTransportsAreRefusedAtCreate) {
    run_processes(3, [](int rank) {
        simulate_hosts(1);
        const char *const asked[] = {"auto", "tcp", "ucx"};
        setenv("LIBDDP_TRANSPORT", asked[rank], 1);
        ddp_comm *comm = nullptr;
        EXPECT_TRUE(fails_with(ddp_comm_create(nullptr, &comm), DDP_ERROR_MISMATCH,
                               {"LIBDDP_TRANSPORT is tcp on rank 1, and ucx on rank 2"}));
    });
}

TEST(Needs, RanksWithDifferentAlgorithmsAreRefusedAtCreate) {
    for (const std::string name : {"LIBDDP_ALGORITHM", "LIBDDP_INLINE_BYTES",
                                   "LIBDDP_LATENCY_BYTES", "LIBDDP_PIECE_BYTES"}) {
        run_processes(3, [&](int rank) {
            simulate_hosts(2);
            if (rank == 1) setenv(name.c_str(), contains(name, "BYTES") ? "1K" : "latency", 1);
            ddp_comm *comm = nullptr;
            EXPECT_TRUE(fails_with(ddp_comm_create(nullptr, &comm), DDP_ERROR_MISMATCH, {name}));
        });
    }
}

} // namespace
