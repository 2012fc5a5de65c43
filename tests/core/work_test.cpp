// Asynchronous work: handles, callbacks, threads, and the order of releases.
#include <atomic>
#include <future>
#include <thread>

#include "core/harness.h"

namespace {

// Runs a C++ function as a completion callback.
struct Completion {
    std::function<void(ddp_status)> body;
    std::promise<void> has_run;

    void attach(ddp_work *work) {
        REQUIRE_OK(ddp_work_on_complete(
            work,
            [](void *user, ddp_status status) {
                auto *self = static_cast<Completion *>(user);
                self->body(status);
                self->has_run.set_value();
            },
            this));
    }
    void wait() { has_run.get_future().wait(); }
};

TEST(Work, ABoundedWaitIsPendingAndHarmless) {
    const Latch has_waited;
    run_ranks(2, [&](Comm &comm, int rank) {
        float value = 1;
        ddp_work *work = nullptr;
        if (rank == 1) has_waited.wait();
        REQUIRE_OK(sum(comm, &value, 1, &work));
        if (rank == 0) {
            EXPECT_EQ(ddp_work_test(work), DDP_PENDING);
            EXPECT_EQ(ddp_work_wait(work, 0), DDP_PENDING);
            EXPECT_EQ(ddp_work_wait(work, 0.08), DDP_PENDING);
            has_waited.count_down();
        }
        EXPECT_EQ(ddp_work_wait(work, -1), DDP_OK);
        EXPECT_EQ(ddp_work_test(work), DDP_OK);
        EXPECT_EQ(value, 2);
        ddp_work_release(work);
    });
}

TEST(Work, ProgressesWhileTheCallerIsElsewhere) {
    const Latch rank_1_is_done;
    run_ranks(2, [&](Comm &comm, int rank) {
        std::vector<float> values(300000, 1);
        ddp_work *work = nullptr;
        REQUIRE_OK(sum(comm, values.data(), values.size(), &work));
        if (rank == 0) rank_1_is_done.wait();
        while (ddp_work_test(work) == DDP_PENDING) sleep_seconds(0.001);
        if (rank == 1) rank_1_is_done.count_down();
        EXPECT_EQ(values, std::vector<float>(300000, 2));
        ddp_work_release(work);
    });
}

TEST(Work, RunsInTheOrderOfSubmissionEvenIfReleased) {
    run_ranks(2, [](Comm &comm, int) {
        std::vector<float> values(10000, 1);
        for (int i = 0; i < 100; i++) {
            ddp_work *work = nullptr;
            REQUIRE_OK(sum(comm, values.data(), i % 2 ? values.size() : 1, &work));
            REQUIRE_OK(ddp_work_release(work));
        }
        REQUIRE_OK(barrier(comm));
        EXPECT_EQ(values.front(), 0x1p100F);
        EXPECT_EQ(values.back(), 0x1p50F);
    });
}

TEST(Work, ACallbackMaySubmitAndWait) {
    run_ranks(3, [](Comm &comm, int) {
        float value = 1;
        const std::thread::id caller = std::this_thread::get_id();
        Completion completion;
        completion.body = [&](ddp_status status) {
            EXPECT_EQ(status, DDP_OK);
            EXPECT_NE(std::this_thread::get_id(), caller);
            EXPECT_EQ(sum(comm, &value, 1), DDP_OK);
        };
        ddp_work *work = nullptr;
        REQUIRE_OK(sum(comm, &value, 1, &work));
        completion.attach(work);
        EXPECT_TRUE(fails_with(ddp_work_on_complete(
                                   work, [](void *, ddp_status) {}, nullptr),
                               DDP_ERROR_STATE, {"already has a callback"}));
        ddp_work_release(work);
        completion.wait();
        EXPECT_EQ(value, 9);
    });
}

TEST(Work, ASlowCallbackHoldsUpNoData) {
    run_ranks(2, [](Comm &comm, int) {
        std::promise<void> second_is_done;
        Completion completion;
        completion.body = [&](ddp_status) { second_is_done.get_future().wait(); };
        ddp_work *first = nullptr;
        ddp_work *second = nullptr;
        REQUIRE_OK(ddp_barrier(comm, nullptr, &first));
        completion.attach(first);
        REQUIRE_OK(ddp_barrier(comm, nullptr, &second));
        while (ddp_work_test(second) == DDP_PENDING) sleep_seconds(0.001);
        second_is_done.set_value();
        EXPECT_EQ(wait_and_release(first), DDP_OK);
        EXPECT_EQ(wait_and_release(second), DDP_OK);
        comm.destroy();
    });
}

TEST(Work, ACallbackSeesTheFailureAndMayDestroyTheCommunicator) {
    run_processes(2, [](int rank) {
        ddp_comm *comm = nullptr;
        REQUIRE_OK(ddp_comm_create(nullptr, &comm));
        static float values[2];
        static Completion completion;
        completion.body = [comm](ddp_status status) {
            EXPECT_TRUE(fails_with(status, DDP_ERROR_MISMATCH, {"1 float32", "2 float32"}));
            EXPECT_EQ(ddp_comm_destroy(comm), DDP_OK);
        };
        ddp_work *work = nullptr;
        REQUIRE_OK(sum(comm, values, rank + 1, &work));
        completion.attach(work);
        completion.wait();
        EXPECT_EQ(wait_and_release(work), DDP_ERROR_MISMATCH);
    });
}

TEST(Work, HandlesAndMemoryOutliveTheirCommunicator) {
    run_ranks(2, [](Comm &comm, int) {
        const Set set(comm, {10});
        Buffer buffer(comm, 400000, true);
        buffer.data<float>()[99999] = 1;
        ddp_work *work = nullptr;
        REQUIRE_OK(sum(comm, buffer.data<float>(), 100000, &work));
        REQUIRE_OK(ddp_work_wait(work, -1));
        comm.destroy();

        EXPECT_EQ(buffer.data<float>()[99999], 2);
        EXPECT_TRUE(set.holds(0, 0));
        EXPECT_TRUE(fails_with(ddp_buckets_begin(set, 1, 1, 1), DDP_ERROR_STATE, {"destroyed"}));
        ddp_status seen = DDP_PENDING;
        Completion completion;
        completion.body = [&](ddp_status status) { seen = status; };
        completion.attach(work);
        EXPECT_EQ(seen, DDP_OK);
        EXPECT_EQ(wait_and_release(work), DDP_OK);
    });
}

TEST(Work, ManyThreadsSubmitAndWaitAtOnce) {
    run_ranks(2, [](Comm &comm, int) {
        // The calls are all alike, so the threads may take their turns in any order.
        std::atomic<int> wrong{0};
        const auto submit_and_wait = [&] {
            for (int i = 0; i < 150; i++) {
                std::vector<float> values(6000, 1);
                ddp_work *work = nullptr;
                ddp_status status =
                    sum(comm, values.data(), values.size(), i % 2 ? &work : nullptr);
                if (work) status = wait_and_release(work);
                wrong += status != DDP_OK || values != std::vector<float>(6000, 2);
            }
        };
        std::thread threads[4];
        for (std::thread &thread : threads) thread = std::thread(submit_and_wait);
        for (std::thread &thread : threads) thread.join();
        EXPECT_EQ(wrong, 0);
    });
}

TEST(Work, RanksMayBeThreadsOfOneProcess) {
    run_processes(2, [](int process) {
        for (const char *name : {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}) {
            unsetenv(name);
        }
        const auto run = [](int rank) {
            auto options = sized<ddp_comm_options>();
            options.set = DDP_COMM_SET_RANK;
            options.rank = rank;
            options.size = 3;
            Comm comm(&options);
            std::vector<float> values(50000, 1);
            if (rank == 1) sleep_seconds(0.2); // long enough to be taken for dead
            EXPECT_EQ(sum(comm, values.data(), values.size()), DDP_OK);
            EXPECT_EQ(values.back(), 3);
        };
        if (process == 1) return run(2);
        std::thread other(run, 1);
        run(0);
        other.join();
    });
}

TEST(Work, SeveralCommunicatorsAreIndependent) {
    run_processes(2, [](int rank) {
        const Comm first;
        const Comm second;
        float values[2] = {1, 10};
        ddp_work *works[2] = {};
        for (const int which : {rank, 1 - rank}) {
            REQUIRE_OK(sum(which ? second : first, &values[which], 1, &works[which]));
        }
        for (ddp_work *work : works) REQUIRE_OK(wait_and_release(work));
        EXPECT_EQ(values[0], 2);
        EXPECT_EQ(values[1], 20);
        REQUIRE_OK(ddp_comm_abort(first, nullptr));
        EXPECT_EQ(barrier(second), DDP_OK);
    });
}

} // namespace
