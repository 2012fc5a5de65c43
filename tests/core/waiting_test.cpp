// How ranks wait for each other: sleeping, waking, and what the deadline counts.
#include <ctime>

#include "core/harness.h"

namespace {

double seconds_on(clockid_t clock) {
    timespec now{};
    clock_gettime(clock, &now);
    return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

TEST(Waiting, ALongWaitSleeps) {
    const Latch has_waited;
    run_ranks(2, [&](Comm &comm, int rank) {
        if (rank == 1) has_waited.wait();
        ddp_work *work = nullptr;
        REQUIRE_OK(ddp_barrier(comm, nullptr, &work));
        if (rank == 0) {
            const double before = seconds_on(CLOCK_THREAD_CPUTIME_ID);
            EXPECT_EQ(ddp_work_wait(work, 1), DDP_PENDING);
            EXPECT_LT(seconds_on(CLOCK_THREAD_CPUTIME_ID) - before, 0.02);
            has_waited.count_down();
        }
        EXPECT_EQ(wait_and_release(work), DDP_OK);
    });
}

// Every result is right without a wake-up too, but only at the sleeper's next tick, after 50 ms.
TEST(Waiting, TheLastRankToArriveWakesTheSleepers) {
    run_processes(2, [](int rank) {
        constexpr int calls = 100;
        setenv("LIBDDP_SPIN", "0", 1);
        const Comm comm;
        int slept_through = 0;
        for (int call = 0; call < calls; call++) {
            if (rank == 1) sleep_seconds(0.001);
            const double start = seconds_on(CLOCK_MONOTONIC);
            REQUIRE_OK(barrier(comm));
            slept_through += seconds_on(CLOCK_MONOTONIC) - start >= 0.05;
        }
        EXPECT_LT(slept_through, calls / 3);
    });
}

TEST(Waiting, ProgressRestartsTheDeadline) {
    run_ranks(2, [](Comm &comm, int rank) {
        const ddp_call_options options = timeout_option(1.5);
        for (int call = 0; call < 12; call++) {
            if (rank == 1) sleep_seconds(0.2);
            REQUIRE_OK(ddp_barrier(comm, &options, nullptr));
        }
    });
}

TEST(Waiting, ASuspendedRankDoesNotHoldThatTimeAgainstTheOthers) {
    const Latch has_resumed;
    run_ranks(2, [&](Comm &comm, int rank) {
        const ddp_call_options options = timeout_option(3);
        if (rank == 1) has_resumed.wait();
        ddp_work *work = nullptr;
        REQUIRE_OK(ddp_barrier(comm, &options, &work));
        if (rank == 0) {
            EXPECT_EQ(ddp_work_wait(work, 0.1), DDP_PENDING);
            stop_while([] { sleep_seconds(3); });
            EXPECT_EQ(ddp_work_wait(work, 0.1), DDP_PENDING);
            has_resumed.count_down();
        }
        EXPECT_EQ(wait_and_release(work), DDP_OK);
    });
}

TEST(Waiting, AStalledRankThatWakesCannotWriteIntoMemoryThatReplacedAFailedRing) {
    const Latch is_stopped;
    const Latch has_failed;
    const Latch has_woken;
    run_ranks(2, [&](Comm &comm, int rank) {
        constexpr size_t count = 50000; // fits where the ring was
        std::vector<float> values(count, 1);
        if (rank == 1) {
            ddp_work *work = nullptr;
            REQUIRE_OK(sum(comm, values.data(), count, &work));
            EXPECT_EQ(ddp_work_wait(work, 0.01), DDP_PENDING);
            stop_while([&] {
                is_stopped.count_down();
                has_failed.wait();
            });
            EXPECT_EQ(wait_and_release(work), DDP_ERROR_TIMEOUT);
            has_woken.count_down();
            return;
        }
        is_stopped.wait();
        const ddp_call_options options = timeout_option(0.1);
        EXPECT_EQ(ddp_allreduce(comm, values.data(), values.data(), count, DDP_FLOAT32, DDP_SUM,
                                &options, nullptr),
                  DDP_ERROR_TIMEOUT);
        Buffer buffer(comm, 4 * count, true);
        auto *later = buffer.data<float>();
        std::fill_n(later, count, 7);
        has_failed.count_down();
        has_woken.wait();
        EXPECT_EQ(std::count(later, later + count, 7), static_cast<long>(count));
    });
}

} // namespace
