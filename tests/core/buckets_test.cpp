// Gradient buckets: the arithmetic, the order of launch, and steps that go astray.
#include <sched.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <numeric>
#include <random>
#include <thread>

#include "core/harness.h"
#include "core/oracle.h"

namespace {

// Records the buckets whose hooks have run.
struct Hooks {
    std::mutex mutex;
    std::vector<int> order;
    std::function<void(int)> also;

    ddp_buckets_options options() {
        ddp_buckets_options chosen = Set::with_bucket_bytes(4096);
        chosen.on_bucket_user = this;
        chosen.on_bucket = [](void *user, int32_t bucket) {
            auto *self = static_cast<Hooks *>(user);
            if (self->also) self->also(bucket);
            const std::lock_guard<std::mutex> lock(self->mutex);
            self->order.push_back(bucket);
        };
        return chosen;
    }
    std::vector<int> seen() {
        const std::lock_guard<std::mutex> lock(mutex);
        return order;
    }
    void wait_for(size_t count) {
        while (seen().size() < count) sleep_seconds(0.001);
    }
};

std::vector<int> unused_in(ddp_buckets *set) {
    const ddp_step_result result = Set::result(set);
    return {result.unused, result.unused + result.unused_count};
}

// A model of random tensors, some in the rank's own memory, of which each rank skips a few.
class RandomModel {
  public:
    static constexpr int tensors = 24;
    static constexpr double loss_scale = 4;

    explicit RandomModel(ddp_comm *comm) : comm_(comm), own_memory_(tensors) {
        std::mt19937_64 common(ddp_comm_size(comm));
        const ddp_buckets_options options = Set::with_bucket_bytes(60000);
        REQUIRE_OK(ddp_buckets_create(comm, &options, &set_));
        for (int i = 0; i < tensors; i++) {
            const size_t count = i == 5 ? 0 : common() % (i % 4 ? 300 : 30000);
            const auto dtype = static_cast<ddp_dtype>(DDP_FLOAT32 + common() % 4);
            if ((i + ddp_comm_rank(comm)) % 3 == 0) own_memory_[i].resize(count + 1);
            void *data = own_memory_[i].empty() ? nullptr : own_memory_[i].data();
            REQUIRE_OK(Set::declare(set_, "t", count, dtype, data));
        }
        REQUIRE_OK(ddp_buckets_commit(set_));
    }
    ~RandomModel() { ddp_buckets_destroy(set_); }
    RandomModel(const RandomModel &) = delete;
    RandomModel &operator=(const RandomModel &) = delete;

    void run(int step) {
        const int rank = ddp_comm_rank(comm_);
        std::vector<int> order(tensors);
        std::iota(order.begin(), order.end(), 0);
        std::shuffle(order.begin(), order.end(), std::mt19937(step * 10 + rank));
        REQUIRE_OK(ddp_buckets_begin(set_, weight(step, rank), multiplier(rank), loss_scale));
        for (const int i : order) {
            const ddp_region tensor = region(i);
            oracle::fill(tensor.data, tensor.count, tensor.dtype, step * tensors + i, rank);
            if (uses(step, rank, i)) REQUIRE_OK(ddp_buckets_ready(set_, i));
        }
        REQUIRE_OK(ddp_buckets_finish(set_, nullptr));
    }

    void check(int step) {
        double total = 0;
        for (int rank = 0; rank < ddp_comm_size(comm_); rank++) total += weight(step, rank);
        double squares = 0;
        double largest = 0;
        std::vector<int> unused;
        for (int i = 0; i < tensors; i++) {
            const ddp_region tensor = region(i);
            const std::vector<int> users = users_of(step, i);
            if (users.empty()) unused.push_back(i);
            const double kept_scale = tensor.dtype == DDP_FLOAT16 ? loss_scale : 1;
            const double precision = std::ldexp(1, -oracle::format_of(tensor.dtype).fraction_bits);
            for (size_t at = 0; at < tensor.count; at++) {
                double exact = 0;
                for (const int rank : users) {
                    const uint64_t bits =
                        oracle::input_bits(tensor.dtype, step * tensors + i, rank, at);
                    exact += multiplier(rank) * oracle::to_double(bits, tensor.dtype) / total /
                             loss_scale;
                }
                const uint64_t stored = oracle::bits_at(tensor.data, at, tensor.dtype);
                const double got = oracle::to_double(stored, tensor.dtype) / kept_scale;
                const double sums = tensor.dtype == DDP_FLOAT64 ? 1e-14 : 5e-6;
                ASSERT_NEAR(got, exact, precision * std::abs(exact) + sums) << "tensor " << i;
                squares += got * got;
                largest = std::max(largest, std::abs(got));
            }
            expect_same_on_all_ranks(comm_, tensor.data,
                                     tensor.count * ddp_dtype_size(tensor.dtype));
        }
        const ddp_step_result result = Set::result(set_);
        EXPECT_EQ(result.step, static_cast<uint64_t>(step));
        EXPECT_EQ(result.total_weight, total);
        EXPECT_NEAR(result.sum_of_squares, squares, 1e-10 * squares);
        EXPECT_EQ(result.max_abs, largest);
        EXPECT_EQ(result.not_finite, 0);
        EXPECT_EQ(unused_in(set_), unused);
        expect_same_on_all_ranks(comm_, &result.sum_of_squares, sizeof(double));
    }

  private:
    static double weight(int step, int rank) { return (step + 2 * rank) % 4; }
    static double multiplier(int rank) { return 1.5 + rank; }
    static bool uses(int step, int rank, int i) { return oracle::random_bits(step, rank, i) % 3; }

    std::vector<int> users_of(int step, int i) const {
        std::vector<int> users;
        for (int rank = 0; rank < ddp_comm_size(comm_); rank++) {
            if (weight(step, rank) > 0 && uses(step, rank, i)) users.push_back(rank);
        }
        return users;
    }
    ddp_region region(int i) {
        ddp_region found = Set::region(set_, i);
        EXPECT_EQ(reinterpret_cast<uintptr_t>(found.data) % 64, 0U);
        if (!own_memory_[i].empty()) found.data = own_memory_[i].data();
        return found;
    }

    ddp_comm *comm_;
    ddp_buckets *set_ = nullptr;
    std::vector<std::vector<double>> own_memory_;
};

class Buckets : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Buckets, testing::Values(1, 2, 3, 4));

TEST_P(Buckets, WeightedMeanAndStatisticsMatchTheOracle) {
    run_ranks(GetParam(), [](Comm &comm, int) {
        RandomModel model(comm);
        for (int step = 1; step <= 5; step++) {
            model.run(step);
            model.check(step);
        }
    });
}

TEST(Buckets, AWeightOfZeroLeavesOutEvenNaN) {
    run_ranks(3, [](Comm &comm, int rank) {
        const Set set(comm, {5, 50000});
        const double weights[] = {10, 0, 30};
        const float values[] = {1, NAN, 5};
        REQUIRE_OK(ddp_buckets_begin(set, weights[rank], weights[rank], rank == 1 ? 8 : 1));
        for (const int i : {0, 1}) set.produce(i, values[rank]);
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        EXPECT_TRUE(set.holds(0, 4) && set.holds(1, 4));
        EXPECT_EQ(Set::result(set).not_finite, 0);
    });
}

// Ranks that share a CPU take other paths for small operations.
TEST(Buckets, StatisticsDoNotDependOnTheNumberOfCpus) {
    const auto sums_of_squares = [](int rank) {
        Comm comm;
        const Set set(comm, {3000}, Set::with_bucket_bytes(1 << 20));
        std::mt19937 random(rank);
        std::vector<double> sums;
        for (int step = 0; step < 20; step++) {
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            std::generate_n(set.data(0), 3000,
                            [&] { return std::normal_distribution<float>()(random); });
            REQUIRE_OK(ddp_buckets_ready(set, 0));
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            sums.push_back(Set::result(set).sum_of_squares);
        }
        return sums;
    };
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    run_processes(2, [&](int rank) {
        const std::vector<double> on_all_cpus = sums_of_squares(rank);
        ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
        EXPECT_EQ(sums_of_squares(rank), on_all_cpus);
    });
}

TEST(Buckets, OneInfinityOnOneRankIsReportedToAll) {
    run_ranks(3, [](Comm &comm, int rank) {
        const Set set(comm, {5, 50000});
        for (const int where : {0, 1, -1}) {
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            for (const int i : {0, 1}) {
                std::fill_n(set.data(i), 5, 1);
                if (rank == 2 && i == where) set.data(i)[4] = INFINITY;
                REQUIRE_OK(ddp_buckets_ready(set, i));
            }
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            EXPECT_EQ(Set::result(set).not_finite, where >= 0);
            EXPECT_EQ(std::isinf(Set::result(set).sum_of_squares), where >= 0);
        }
    });
}

TEST(Buckets, AreReducedBeforeFinishInAnOrderThatIsLearned) {
    run_ranks(2, [](Comm &comm, int rank) {
        Hooks hooks;
        const Set set(comm, {1024, 1024, 1024}, hooks.options());
        ASSERT_EQ(Set::region(set, 0).bucket, 2);
        hooks.also = [&](int bucket) { EXPECT_TRUE(set.holds(2 - bucket, 2)); };
        for (int step = 0; step < 2; step++) {
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            for (const int i : {0, 2, 1}) {
                set.produce(i, rank ? 3 : 1);
                if (step == 1) hooks.wait_for(i == 0 ? 4 : 5);
            }
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        }
        EXPECT_EQ(hooks.seen(), (std::vector<int>{0, 1, 2, 2, 0, 1}));
    });
}

TEST(Buckets, ASkippedLayerAndACollectiveInMidStepDoNotHang) {
    run_ranks(2, [](Comm &comm, int rank) {
        const Set set(comm, {1024, 1024, 1024});
        for (int step = 0; step < 3; step++) {
            float value = 1;
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            if (rank == step % 2) set.produce(2, 6);
            REQUIRE_OK(sum(comm, &value, 1));
            set.produce(0, value);
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            EXPECT_TRUE(set.holds(2, 3) && set.holds(1, 0) && set.holds(0, 2));
            EXPECT_EQ(unused_in(set), std::vector<int>{1});
        }
    });
}

TEST(Buckets, TensorsMayBecomeReadyOnManyThreads) {
    run_ranks(2, [](Comm &comm, int rank) {
        constexpr int tensors = 200;
        const Set set(comm, std::vector<size_t>(tensors, 700), Set::with_bucket_bytes(30000));
        for (int step = 0; step < 10; step++) {
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            std::atomic<int> next{tensors - 1};
            const auto produce = [&] {
                for (int i = next--; i >= 0; i = next--) {
                    set.produce(i, static_cast<float>(i + step + 2 * rank));
                }
            };
            std::thread threads[4];
            for (std::thread &thread : threads) thread = std::thread(produce);
            for (std::thread &thread : threads) thread.join();
            ddp_work *work = nullptr;
            REQUIRE_OK(ddp_buckets_finish(set, &work));
            REQUIRE_OK(wait_and_release(work));
            for (int i = 0; i < tensors; i++) {
                ASSERT_TRUE(set.holds(i, static_cast<float>(i + step + 1))) << i;
            }
        }
    });
}

TEST(Buckets, CancelDropsTheStepOnEveryRankAndTheNextIsRight) {
    run_ranks(3, [](Comm &comm, int rank) {
        Hooks hooks;
        const Set set(comm, {50000, 50000}, hooks.options());
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        set.produce(1, 9);
        if (rank == 1) {
            EXPECT_EQ(ddp_buckets_cancel(set, nullptr), DDP_OK);
        } else {
            set.produce(0, 9);
            EXPECT_TRUE(fails_with(ddp_buckets_finish(set, nullptr), DDP_CANCELLED,
                                   {"Rank 1 cancelled step 1"}));
        }
        auto result = sized<ddp_step_result>();
        EXPECT_EQ(ddp_buckets_result(set, &result), DDP_ERROR_STATE);
        EXPECT_EQ(hooks.seen(), std::vector<int>{0}); // none for the bucket that was not reduced

        REQUIRE_OK(ddp_buckets_begin(set, 1, 3, 1));
        for (const int i : {1, 0}) set.produce(i, static_cast<float>(rank));
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        EXPECT_TRUE(set.holds(0, 3) && set.holds(1, 3));
    });
}

TEST(Buckets, ASetWithoutTensorsStillSteps) {
    run_ranks(2, [](Comm &comm, int rank) {
        const Set set(comm, {});
        REQUIRE_OK(ddp_buckets_begin(set, rank + 1, 1, 1));
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        EXPECT_EQ(Set::result(set).total_weight, 3);
    });
}

TEST(Buckets, TwoSetsInterleaveDifferentlyOnEachRank) {
    run_ranks(2, [](Comm &comm, int rank) {
        const Set first(comm, {50000});
        const Set second(comm, {60000});
        const Set *sets[] = {&first, &second};
        for (const int which : {rank, 1 - rank}) {
            REQUIRE_OK(ddp_buckets_begin(*sets[which], 1, 1, 1));
            sets[which]->produce(0, static_cast<float>(10 * which + 2 * rank));
        }
        for (const Set *set : sets) REQUIRE_OK(ddp_buckets_finish(*set, nullptr));
        EXPECT_TRUE(first.holds(0, 1) && second.holds(0, 11));
    });
}

TEST(Buckets, SetsMayBeReplacedWhileOtherRanksLag) {
    run_ranks(3, [](Comm &comm, int rank) {
        for (int round = 0; round < 150; round++) {
            const Set set(comm, {static_cast<size_t>(100 * round + 1)});
            EXPECT_TRUE(set.holds(0, 0));
            REQUIRE_OK(ddp_buckets_begin(set, 1, 3, 1));
            set.produce(0, static_cast<float>(round + rank));
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            ASSERT_TRUE(set.holds(0, static_cast<float>(3 * round + 3)));
        }
    });
}

TEST(Buckets, ACallbackMayRunAWholeStepWithHooks) {
    run_ranks(2, [](Comm &comm, int) {
        struct State {
            Hooks hooks;
            const Set *set = nullptr;
            std::atomic<size_t> hooks_at_finish{0};
        } state;
        const Set set(comm, {1024, 1024}, state.hooks.options());
        state.set = &set;
        ddp_work *work = nullptr;
        REQUIRE_OK(ddp_barrier(comm, nullptr, &work));
        const auto run_step = [](void *user, ddp_status) {
            auto *shared = static_cast<State *>(user);
            EXPECT_EQ(ddp_buckets_begin(*shared->set, 1, 1, 1), DDP_OK);
            EXPECT_EQ(ddp_buckets_finish(*shared->set, nullptr), DDP_OK);
            shared->hooks_at_finish = shared->hooks.seen().size();
        };
        REQUIRE_OK(ddp_work_on_complete(work, run_step, &state));
        ddp_work_release(work);
        while (state.hooks_at_finish == 0) sleep_seconds(0.001);
        EXPECT_EQ(state.hooks_at_finish, 2U);
    });
}

TEST(Buckets, CommitNamesTheFirstDifference) {
    const char *const expected[] = {
        "tensor 70 is \"t70\" with 9 float32 values on rank 2",
        "tensor 70 is \"t70\" with 8 float16 values on rank 2",
        "tensor 70 is \"other\" with 8 float32 values on rank 2",
        "tensor 70 is absent on rank 2",
        "the bucket size is 512 bytes on rank 2",
    };
    for (int kind = 0; kind < 5; kind++) {
        run_ranks(3, [&](Comm &comm, int rank) {
            const int odd = rank == 2 ? kind : -1;
            const ddp_buckets_options options = Set::with_bucket_bytes(odd == 4 ? 512 : 1024);
            ddp_buckets *set = nullptr;
            REQUIRE_OK(ddp_buckets_create(comm, &options, &set));
            for (int i = 0; i < (odd == 3 ? 70 : 100); i++) {
                const int change = i >= 70 ? odd : -1;
                REQUIRE_OK(Set::declare(set, change == 2 ? "other" : "t" + std::to_string(i),
                                        change == 0 ? 9 : 8,
                                        change == 1 ? DDP_FLOAT16 : DDP_FLOAT32));
            }
            const char *usual = kind == 4 ? "1024 bytes on rank 0" : "8 float32 values on rank 0";
            EXPECT_TRUE(
                fails_with(ddp_buckets_commit(set), DDP_ERROR_MISMATCH, {expected[kind], usual}));
            ddp_buckets_destroy(set);
        });
    }
}

TEST(Buckets, ACollectiveOnOneRankOnlyIsShownAgainstTheEndOfTheStep) {
    run_ranks(2, [](Comm &comm, int rank) {
        const Set set(comm, {50000});
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        const ddp_status status = rank == 0 ? barrier(comm) : ddp_buckets_finish(set, nullptr);
        EXPECT_TRUE(fails_with(status, DDP_ERROR_MISMATCH,
                               {"called barrier", "end of step 1 in bucket set 1"}));
    });
}

TEST(Buckets, LossScalesMustAgree) {
    run_ranks(2, [](Comm &comm, int rank) {
        const Set set(comm, {10});
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, rank ? 512 : 1024));
        EXPECT_TRUE(fails_with(ddp_buckets_finish(set, nullptr), DDP_ERROR_MISMATCH,
                               {"rank 1", "loss scale 512", "1024"}));
    });
}

TEST(Buckets, ARankThatLeavesInMidStepIsNamed) {
    for (const bool is_killed : {true, false}) {
        ProcessOptions options;
        if (is_killed) options.killed = {1};
        const Latch has_launched;
        const Latch has_noticed;
        run_ranks(
            2,
            [&](Comm &comm, int rank) {
                Set set(comm, {50000, 50000});
                REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
                set.produce(1, 1);
                if (rank == 1) {
                    has_launched.wait();
                    if (is_killed) raise(SIGKILL);
                    set.destroy();
                    return has_noticed.wait();
                }
                set.produce(0, 1);
                has_launched.count_down();
                EXPECT_TRUE(fails_with(ddp_buckets_finish(set, nullptr),
                                       is_killed ? DDP_ERROR_PEER_LOST : DDP_ERROR_ABORTED,
                                       {"rank 1"}));
                EXPECT_TRUE(set.holds(0, 1));
                has_noticed.count_down();
            },
            options);
    }
}

} // namespace
