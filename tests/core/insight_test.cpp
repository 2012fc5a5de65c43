// The history, the counters' times, and the limit on work.
#include <ctime>

#include "core/layouts.h"

namespace {

std::vector<ddp_operation> history_of(ddp_comm *comm, size_t capacity) {
    std::vector<ddp_operation> operations(capacity);
    operations[0].struct_size = sizeof(ddp_operation);
    size_t count = 0;
    REQUIRE_OK(ddp_comm_history(comm, operations.data(), capacity, &count));
    operations.resize(count);
    return operations;
}

TEST(History, ItHasTheLastOperationsOldestFirstWithThoseThatRun) {
    const Latch has_looked;
    run_processes(2, [&](int rank) {
        setenv("LIBDDP_HISTORY", "4", 1);
        const Comm comm;
        float values[5] = {};
        for (int i = 0; i < 9; i++) REQUIRE_OK(sum(comm, values, 5));
        const ddp_call_options labelled = label_option("weights");
        REQUIRE_OK(ddp_broadcast(comm, values, values, 2, DDP_INT32, 1, &labelled, nullptr));
        Bytes word(3);
        if (rank == 1) {
            has_looked.wait();
            REQUIRE_OK(send_bytes(comm, word, 0, 6));
            return;
        }
        ddp_work *work = nullptr;
        REQUIRE_OK(recv_bytes(comm, word, 1, 6, &work));
        size_t kept = 0;
        REQUIRE_OK(ddp_comm_history(comm, nullptr, 0, &kept));
        EXPECT_EQ(kept, 4U);
        const std::vector<ddp_operation> all = history_of(comm, 10);
        has_looked.count_down();
        ASSERT_EQ(all.size(), 4U);
        const auto facts = [](const ddp_operation &of) {
            return std::tuple(std::string(of.name), int(of.number), int(of.count), of.dtype, of.op,
                              of.peer, of.tag, of.status, std::string(of.label));
        };
        EXPECT_EQ(facts(all[0]),
                  std::tuple("allreduce", 8, 5, DDP_FLOAT32, DDP_SUM, -1, -1, DDP_OK, ""));
        EXPECT_EQ(facts(all[2]),
                  std::tuple("broadcast", 10, 2, DDP_INT32, 0, 1, -1, DDP_OK, "weights"));
        EXPECT_EQ(facts(all[3]), std::tuple("recv", 0, 3, DDP_UINT8, 0, 1, 6, DDP_PENDING, ""));
        EXPECT_LE(all[0].start, all[3].start);
        EXPECT_NEAR(all[3].start, static_cast<double>(time(nullptr)), 60);
        REQUIRE_OK(wait_and_release(work));
        EXPECT_EQ(history_of(comm, 1).at(0).status, DDP_OK);
    });
}

TEST(History, AnOlderAndANewerStructAreFilledAtTheirOwnStride) {
    run_ranks(1, [](Comm &comm, int) {
        for (int i = 0; i < 3; i++) REQUIRE_OK(barrier(comm));
        for (const size_t words : {size_t{3}, size_t{40}}) {
            std::vector<uint64_t> memory(2 * words + 1, 99);
            memory[0] = words * sizeof(uint64_t);
            size_t count = 0;
            REQUIRE_OK(ddp_comm_history(comm, reinterpret_cast<ddp_operation *>(memory.data()), 2,
                                        &count));
            EXPECT_EQ(std::tuple(count, memory[2], memory[words + 2], memory.back()),
                      std::tuple(2U, 2U, 3U, 99U));
        }
    });
}

TEST(History, AFailureLogsTheLastOperationsOnce) {
    run_ranks(2, [](Comm &comm, int rank) {
        static std::vector<std::string> logged;
        ddp_set_log_callback(
            [](void *, ddp_log_level, const char *text) { logged.emplace_back(text); }, nullptr);
        float values[3] = {};
        REQUIRE_OK(barrier(comm));
        EXPECT_EQ(sum(comm, values, 2 + rank), DDP_ERROR_MISMATCH);
        EXPECT_TRUE(fails_with(barrier(comm), DDP_ERROR_MISMATCH, {"allreduce #2"}));
        comm.destroy();
        ASSERT_EQ(logged.size(), 1U);
        EXPECT_PRED2(contains, logged[0],
                     "\n  allreduce #2, " + std::to_string(2 + rank) + " float32");
        EXPECT_PRED2(contains, logged[0], "not completed\n  barrier #1");
    });
}

class Counters : public LayoutTest {};
INSTANTIATE_LAYOUTS(Counters, "aaa", "abb");

// Only lower bounds, which sleeping guarantees on any machine.
TEST_P(Counters, TheyTellWaitingFromOverlapAndNameTheSlowestRank) {
    const Latch have_computed(2);
    run([&](OwnedComm &comm, int rank) {
        ddp_work *work = nullptr;
        if (rank == 1) {
            have_computed.wait();
            sleep_seconds(1);
        }
        REQUIRE_OK(ddp_barrier(comm, nullptr, &work));
        if (rank != 1) {
            while (counters_of(comm).running == 0) sleep_seconds(0.001);
            sleep_seconds(0.2);
            EXPECT_EQ(counters_of(comm).seconds_waiting, 0);
            have_computed.count_down();
        }
        REQUIRE_OK(wait_and_release(work));
        REQUIRE_OK(barrier(comm));
        const ddp_counters counters = counters_of(comm);
        EXPECT_EQ(counters.slowest_rank, 1);
        EXPECT_EQ(counters.running, 0);
        EXPECT_EQ(counters.seconds_for_slowest > 0, rank != 1);
        if (rank == 1) return;
        EXPECT_GE(counters.seconds_overlapped, 0.19);
        EXPECT_GE(counters.seconds_waiting, 0.5);
    });
}

TEST(Limits, TooManyHandlesOrGroupedCallsAreRefusedAtOnce) {
    constexpr size_t limit = 1 << 18;
    run_ranks(1, [](Comm &comm, int) {
        {
            const Group group(comm);
            for (size_t i = 0; i < limit; i++)
                REQUIRE_OK(ddp_barrier(comm, group.options(), nullptr));
            EXPECT_TRUE(fails_with(ddp_barrier(comm, group.options(), nullptr), DDP_ERROR_RESOURCE,
                                   {"at most 262144 calls"}));
        }
        std::vector<ddp_work *> works(limit);
        for (ddp_work *&work : works) REQUIRE_OK(ddp_barrier(comm, nullptr, &work));
        REQUIRE_OK(wait_and_release(works.back()));
        REQUIRE_OK(ddp_barrier(comm, nullptr, &works.back()));
        ddp_work *excess = nullptr;
        EXPECT_TRUE(fails_with(ddp_barrier(comm, nullptr, &excess), DDP_ERROR_RESOURCE,
                               {"262144 work handles", "release"}));
        for (ddp_work *work : works) ddp_work_release(work);
    });
}

} // namespace
