// The parameter server with workers that do not wait for each other. Tensor r counts rank r's
// updates: only that rank gives it a gradient, of -1, and SGD's rate is 1.
#include <csignal>

#include "strategies/servers.h"
#include "support/captured_log.h"

namespace {

class Tally : public Set {
  public:
    Tally(ddp_comm *comm, const ddp_buckets_options &options)
        : Set(comm, std::vector<size_t>(ddp_comm_size(comm), values), options),
          rank_(ddp_comm_rank(comm)) {}

    void compute() const {
        REQUIRE_OK(ddp_buckets_begin(*this, 3, 3, 2));
        produce(rank_, -2);
        REQUIRE_OK(ddp_buckets_finish(*this, nullptr));
    }
    ddp_status update(ddp_work **work = nullptr) const {
        const ddp_optimizer plain = sgd(1);
        return ddp_buckets_update(*this, &plain, 1, nullptr, work);
    }
    void train(int steps) const {
        for (int step = 0; step < steps; step++) {
            compute();
            REQUIRE_OK(update());
        }
    }
    float *counts(int rank) const {
        auto place = sized<ddp_region>();
        REQUIRE_OK(ddp_buckets_parameter(*this, rank, &place));
        return static_cast<float *>(place.data);
    }
    // The least that any server has shown this rank.
    float seen(int rank) const { return *std::min_element(counts(rank), counts(rank) + values); }
    std::vector<int32_t> lost() const {
        std::vector<int32_t> ranks(8);
        size_t count = 0;
        REQUIRE_OK(ddp_buckets_lost_workers(*this, ranks.data(), ranks.size(), &count));
        ranks.resize(count);
        return ranks;
    }

    static constexpr size_t values = 333;

  private:
    int rank_;
};

class Stale : public LayoutTest {};
INSTANTIATE_LAYOUTS(Stale, "aa", "aaaa", "abc");

TEST_P(Stale, AWorkerRunsAheadByTheBoundAndNoFurther) {
    const Latch are_held(size() - 1);
    run([&](OwnedComm &comm, int rank) {
        const Tally tally(comm, parameter_server(3));
        if (rank == 0) {
            are_held.wait();
            tally.train(1);
        } else {
            tally.train(3);
            tally.compute();
            ddp_work *fourth = nullptr;
            REQUIRE_OK(tally.update(&fourth));
            EXPECT_EQ(ddp_work_wait(fourth, 0.3), DDP_PENDING);
            are_held.count_down();
            REQUIRE_OK(wait_and_release(fourth));
            EXPECT_GE(tally.seen(0), 1);
        }
        for (int done = rank == 0 ? 1 : 4; done < 60;) {
            if (done % 10 == rank) sleep_seconds(0.01);
            tally.train(1);
            done++;
            EXPECT_EQ(tally.seen(rank), done);
            for (int of = 0; of < size(); of++) EXPECT_GE(tally.seen(of), done - 3);
        }
        REQUIRE_OK(ddp_buckets_settle(tally));
    });
}

TEST_P(Stale, WithoutABoundNoCallWaitsAndALateWorkerUndoesNothing) {
    const Latch are_done(size() - 1);
    run([&](OwnedComm &comm, int rank) {
        const Tally tally(comm, parameter_server(-1));
        if (rank == 0) are_done.wait();
        std::vector<float> start(Tally::values, 100);
        auto state = sized<ddp_optimizer_state>();
        state.master = start.data();
        REQUIRE_OK(ddp_buckets_load_state(tally, 1, &state));
        tally.train(10 + rank);
        EXPECT_EQ(Set::result(tally).total_weight, 3);
        EXPECT_EQ(Set::result(tally).sum_of_squares, Tally::values);
        EXPECT_EQ(Set::result(tally).unused_count, size() - 1);
        REQUIRE_OK(ddp_buckets_gather_state(tally, rank, &state));
        EXPECT_EQ(state.updates, 10 + rank);
        EXPECT_EQ(tally.update(), DDP_ERROR_STATE); // and takes no place in the order
        if (rank != 0) are_done.count_down();
        REQUIRE_OK(ddp_buckets_settle(tally));
        for (int of = 0; of < size(); of++) EXPECT_EQ(tally.seen(of), 10 + of + 100 * (of == 1));
        expect_usable(comm);
    });
}

TEST_P(Stale, UnequalAndSkippedStepsEndInTheSameParameters) {
    run([](OwnedComm &comm, int rank) {
        const Tally tally(comm, parameter_server(1));
        for (int epoch = 1; epoch <= 3; epoch++) {
            for (int step = 0; step < 4; step++) { // equal steps may have collectives between them
                if (rank == 0) {
                    REQUIRE_OK(ddp_buckets_begin(tally, 1, 1, 1));
                    REQUIRE_OK(
                        (step % 2 ? ddp_buckets_cancel : ddp_buckets_finish)(tally, nullptr));
                } else {
                    tally.train(1);
                }
                REQUIRE_OK(barrier(comm));
            }
            tally.train(7 * rank);
            REQUIRE_OK(ddp_buckets_settle(tally));
            for (int of = 0; of < size(); of++)
                EXPECT_EQ(tally.seen(of), of ? epoch * (4 + 7 * of) : 0);
        }
        EXPECT_TRUE(tally.lost().empty());
    });
}

TEST_P(Stale, ADeadWorkerIsReportedAndTheRestTrainOn) {
    const Servers dedicated(2);
    run(
        [&](OwnedComm &comm, int rank) {
            const CapturedLog log;
            const Tally tally(comm, dedicated.options(DDP_STRATEGY_PARAMETER_SERVER, 2));
            tally.train(5);
            if (rank == 0) {
                tally.compute();
                raise(SIGKILL);
            }
            tally.train(25);
            REQUIRE_OK(ddp_buckets_settle(tally));
            EXPECT_EQ(tally.lost(), std::vector<int32_t>{0});
            for (int of = 0; of < size(); of++) EXPECT_EQ(tally.seen(of), of ? 30 : 5);
            EXPECT_PRED2(contains, log.text(), "rank 0 (");
            EXPECT_EQ(log.text().find("train on"), log.text().rfind("train on")) << log.text();
        },
        {{0}});
}

TEST(StaleWorkers, AWorkerThatFailsIsLostAndOneThatLeavesIsNot) {
    const Servers dedicated(1);
    run_layout("aaa", [&](OwnedComm &comm, int rank) {
        const CapturedLog log;
        const Tally tally(comm, dedicated.options(DDP_STRATEGY_PARAMETER_SERVER, 1));
        tally.train(2);
        if (rank == 1) REQUIRE_OK(ddp_comm_abort(comm, "its disk is full"));
        if (rank != 0) return;
        tally.train(10);
        REQUIRE_OK(ddp_buckets_settle(tally));
        EXPECT_EQ(tally.lost(), std::vector<int32_t>{1});
    });
}

TEST(StaleWorkers, ARequestToStopReachesEachWorkerOnce) {
    run_layout("aaa", [](OwnedComm &comm, int rank) {
        const Tally tally(comm, parameter_server(-1));
        if (rank == 2) ddp_comm_request_stop(comm);
        do tally.train(1);
        while (!Set::result(tally).should_stop);
        EXPECT_EQ(Set::result(tally).stop_rank, 2);
        REQUIRE_OK(ddp_buckets_settle(tally));
        tally.train(1);
        EXPECT_EQ(Set::result(tally).should_stop, 0);
        REQUIRE_OK(ddp_buckets_settle(tally));
    });
}

TEST(StaleWorkers, AWorkerThatIsStuckIsNamedOnceTheBoundIsReached) {
    const Latch have_started(2), has_failed;
    run_processes(2, [&](int rank) {
        const CapturedLog log;
        auto options = sized<ddp_comm_options>();
        options.timeout_seconds = rank == 0 ? 2 : 60;
        have_started.count_down();
        have_started.wait();
        const Comm comm(&options);
        const Tally tally(comm, parameter_server(2));
        if (rank == 1) return has_failed.wait();
        tally.train(2);
        tally.compute();
        EXPECT_TRUE(
            fails_with(tally.update(), DDP_ERROR_TIMEOUT, {"update of step 3", "rank 1 ("}));
        has_failed.count_down();
    });
}

TEST(StaleWorkers, AWorkerThatTakesItsServerAlongIsToldWhatToDo) {
    const Latch has_left;
    run_layout("aa", [&](OwnedComm &comm, int rank) {
        Tally tally(comm, parameter_server(-1, 1));
        if (rank == 0) {
            tally.destroy();
            return has_left.count_down();
        }
        has_left.wait();
        REQUIRE_OK(ddp_buckets_begin(tally, 1, 1, 1));
        EXPECT_TRUE(fails_with(ddp_buckets_finish(tally, nullptr), DDP_ERROR_PEER_LOST,
                               {"server 0 (in rank 0", "ddp_buckets_settle"}));
    });
}

} // namespace
