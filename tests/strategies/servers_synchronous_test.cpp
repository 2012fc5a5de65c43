// The synchronous parameter server and BytePS against one process in float64.
#include <atomic>

#include "core/oracle.h"
#include "strategies/servers.h"

namespace {

const std::vector<Shape> uneven = {{301}, {1}, {0}, {67, DDP_FLOAT64}, {17}, {523}, {5}};

StepPlan varied_step(int step) {
    StepPlan plan{static_cast<uint64_t>(step), step % 2 ? 4.0 : 1.0};
    plan.weight = [=](int of) { return step == 50 ? 0 : (of + step) % 5; };
    plan.uses = [=](int t, int of) { return t == 4 ? step % 3 : (t + of + step) % 7; };
    return plan;
}

class ParameterServer : public LayoutTest {};
INSTANTIATE_LAYOUTS(ParameterServer, "a", "aa", "aaa", "aaaa", "ab", "abc", "abab");

TEST_P(ParameterServer, FollowsOneProcessForAHundredSteps) {
    const Servers dedicated(size() == 3 ? 2 : 3);
    run([&](OwnedComm &comm, int) {
        ddp_buckets_options mixed = dedicated.options(DDP_STRATEGY_PARAMETER_SERVER);
        mixed.shared_servers = size() % 2;
        Bytes first_bits;
        for (const ddp_buckets_options &options : {parameter_server(), mixed}) {
            Model model(comm, uneven, options);
            for (int step = 0; step < 100; step++) {
                model.step(varied_step(step));
                const double squares = model.reference_sum_of_squares();
                EXPECT_NEAR(Set::result(model).sum_of_squares, squares, 1e-5 * squares);
                if (step % 4 == 1) model.clip(DDP_CLIP_NORM_2, 3);
                if (step % 8 < 2) model.clip(DDP_CLIP_VALUE, 0.1);
                const double rate = 0.01 / (1 + step / 20.0);
                model.update({adam(DDP_ADAMW, rate, 0.1), sgd(rate, 0.9, 0.01, true),
                              adam(DDP_ADAM, rate, 0.1), sgd(rate, 0.5, 0, false, 0.3)},
                             {0, 1, 0, 2, 3, 1, step % 2 ? -1 : 0}, step % 2);
            }
            REQUIRE_OK(ddp_buckets_settle(model));
            model.expect_like_one_process(2e-5);
        }
    });
}

class TwoWays : public LayoutTest {};
INSTANTIATE_LAYOUTS(TwoWays, "aaa", "ab");

TEST_P(TwoWays, SixteenBitParametersHaveMastersOnTheServers) {
    run([](OwnedComm &comm, int) {
        Model model(comm, {{131, DDP_BFLOAT16}, {45}, {1203, DDP_FLOAT16}}, parameter_server());
        for (int step = 0; step < 40; step++) {
            model.step({0, 8});
            if (step % 2) model.clip(DDP_CLIP_VALUE, 0.125);
            model.update({sgd(4e-4)});
        }
        model.expect_like_one_process(1e-4);
        size_t all_state = 0;
        for (int64_t bytes : gather_values(comm, ddp_buckets_state_bytes(model)))
            all_state += bytes;
        EXPECT_EQ(all_state, (131 + 1203) * sizeof(float));
    });
}

TEST_P(TwoWays, StateMovesBetweenServersAndShards) {
    const Servers dedicated(2);
    run([&](OwnedComm &comm, int) {
        const std::vector<Shape> shapes = {{70001}, {131, DDP_BFLOAT16}, {0}, {9, DDP_FLOAT64}};
        Model served(comm, shapes, dedicated.options(DDP_STRATEGY_PARAMETER_SERVER));
        Model sharded(comm, shapes, with_strategy(DDP_STRATEGY_SHARDED));
        Model resumed(comm, shapes, parameter_server());
        const auto train = [](Model &model, uint64_t seed) {
            StepPlan plan{seed};
            plan.weight = [](int of) { return of == 0; }; // so that no order of summing shows
            model.step(plan);
            model.update({adam(DDP_ADAMW, 0.01, 0.1)});
        };
        EXPECT_TRUE(served.gather(0) == sharded.gather(0));
        train(served, 1);
        for (int t : {0, 1, 2, 3}) sharded.load(t, served.gather(t));
        train(sharded, 2);
        for (int t : {0, 1, 2, 3}) resumed.load(t, sharded.gather(t));
        train(resumed, 3);
        train(served, 2);
        train(served, 3);
        EXPECT_TRUE(resumed.parameter_bits() == served.parameter_bits());
        for (int t : {0, 1, 3}) EXPECT_TRUE(resumed.gather(t) == served.gather(t)) << t;

        // Without a master, the servers take the parameter as it lies.
        static_cast<double *>(served.parameter(3).data)[8] = 42;
        const auto fresh = sized<ddp_optimizer_state>();
        REQUIRE_OK(ddp_buckets_load_state(served, 3, &fresh));
        const SavedState found = served.gather(3);
        EXPECT_EQ(std::make_tuple(found.updates, found.master[8], found.first[8]),
                  std::make_tuple(0, 42.0, 0.0));
    });
}

TEST_P(TwoWays, OverflowsCancelsAndStopsReachAllRanks) {
    run([](OwnedComm &comm, int rank) {
        Model model(comm, uneven, parameter_server());
        model.backward({}, [&](int tensor, void *gradient) {
            if (tensor == 5 && rank == 1) static_cast<float *>(gradient)[522] = INFINITY;
        });
        REQUIRE_OK(ddp_buckets_finish(model, nullptr));
        auto found = sized<ddp_statistics>();
        REQUIRE_OK(ddp_buckets_statistics(model, &found));
        EXPECT_EQ(found.not_finite, 1);
        EXPECT_STREQ(found.name, "t5");

        StepPlan partly{1};
        partly.uses = [&](int tensor, int) { return rank != 0 || tensor > 3; };
        model.backward(partly);
        const ddp_status ended = (rank == 0 ? ddp_buckets_cancel : ddp_buckets_finish)(model, {});
        EXPECT_EQ(ended, rank == 0 ? DDP_OK : DDP_CANCELLED);
        if (rank == 1) ddp_comm_request_stop(comm);
        model.step({2});
        EXPECT_EQ(Set::result(model).stop_rank, 1);
        model.update({adam(DDP_ADAM, 0.01)});
        model.expect_like_one_process(1e-5);

        model.step({3});
        const ddp_optimizer own = sgd(rank == 1 ? 0.2 : 0.1);
        EXPECT_TRUE(fails_with(ddp_buckets_update(model, &own, 1, nullptr, nullptr),
                               DDP_ERROR_MISMATCH, {"rank 1", "optimizer's settings"}));
    });
}

// In float32, 1e8 + 1 - 1e8 is 0, and 1e8 - 1e8 + 1 is 1. Rank 1 comes last.
TEST(Serving, SumInRankOrderHoweverTheGradientsArrive) {
    const Servers dedicated(1);
    run_layout("abc", [&](OwnedComm &comm, int rank) {
        for (ddp_strategy strategy : {DDP_STRATEGY_BYTEPS, DDP_STRATEGY_PARAMETER_SERVER}) {
            const Set set(comm, {5000}, dedicated.options(strategy));
            for (int step = 0; step < 10; step++) {
                REQUIRE_OK(ddp_buckets_begin(set, 1, 3, 1));
                if (rank == 1) sleep_seconds(0.002);
                set.produce(0, std::vector<float>{1e8, 1, -1e8}[rank]);
                REQUIRE_OK(ddp_buckets_finish(set, nullptr));
                EXPECT_EQ(Set::result(set).max_abs, 0);
            }
        }
    });
}

TEST(Serving, ShareParametersEvenlyByBytes) {
    const Servers dedicated(3);
    run_layout("aa", [&](OwnedComm &comm, int rank) {
        const std::vector<size_t> counts = {7, 300001, 64, 1000, 13, 4099, 50000};
        const Set set(comm, counts, dedicated.options(DDP_STRATEGY_PARAMETER_SERVER, 0, 1 << 16));
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        for (size_t t = 0; t < counts.size(); t++) set.produce(t, 1);
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        const ddp_optimizer with_momentum = sgd(0.1, 0.9);
        REQUIRE_OK(ddp_buckets_update(set, &with_momentum, 1, nullptr, nullptr));
        const double share = 355184 * sizeof(float) / 3.0;
        for (int server = 0; rank == 0 && server < 3; server++)
            EXPECT_NEAR(dedicated.load(server).state_bytes, share, 0.002 * share);
        REQUIRE_OK(barrier(comm));
    });
}

TEST(Serving, GetABucketBeforeTheStepEnds) {
    const Servers dedicated(1);
    run_layout("aa", [&](OwnedComm &comm, int rank) {
        const Set set(comm, {10, 20000}, dedicated.options(DDP_STRATEGY_PARAMETER_SERVER));
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        set.produce(1, 1);
        while (rank == 0 && dedicated.load(0).bytes_received < 2 * 20000 * sizeof(float)) continue;
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        EXPECT_EQ(Set::result(set).unused_count, 1);
    });
}

// ---- BytePS ----

void expect_weighted_sum(ddp_buckets *set, int tensor, const void *found, Shape shape,
                         const StepPlan &plan, int size) {
    double total = 0;
    for (int of = 0; of < size; of++) total += plan.weight(of);
    const double scale = shape.dtype == DDP_FLOAT16 ? 1 : plan.loss_scale;
    const double tolerance = std::ldexp(4, -oracle::format_of(shape.dtype).fraction_bits);
    for (size_t i = 0; i < shape.count; i += 1 + shape.count / 300) {
        double expected = 0;
        for (int of = 0; of < size; of++) {
            if (plan.weight(of) == 0 || !plan.uses(tensor, of)) continue;
            const uint64_t bits = oracle::input_bits(shape.dtype, plan.seed + tensor, of, i);
            expected += plan.weight(of) / total / scale * oracle::to_double(bits, shape.dtype);
        }
        ASSERT_NEAR(oracle::to_double(oracle::bits_at(found, i, shape.dtype), shape.dtype),
                    expected, tolerance)
            << "tensor " << tensor << " at " << i << " in step " << Set::result(set).step;
    }
}

class BytePs : public LayoutTest {};
INSTANTIATE_LAYOUTS(BytePs, "a", "aaa", "ab", "abc", "aab", "abab", "abcd");

TEST_P(BytePs, GivesWhatAllreduceDoesForAHundredSteps) {
    const Servers spares(size() == 1 ? 0 : 5 - size());
    run([&](OwnedComm &comm, int rank) {
        const std::vector<Shape> shapes = {{301}, {131, DDP_BFLOAT16}, {0}, {67, DDP_FLOAT64},
                                           {17},  {45, DDP_FLOAT16},   {1}};
        std::vector<float> registered(301);
        std::atomic<int> hooks = 0;
        ddp_buckets_options options = spares.options(DDP_STRATEGY_BYTEPS);
        options.on_bucket = [](void *count, int32_t) { ++*static_cast<std::atomic<int> *>(count); };
        options.on_bucket_user = &hooks;
        ddp_buckets *set = nullptr;
        REQUIRE_OK(ddp_buckets_create(comm, &options, &set));
        for (const Shape &shape : shapes) {
            REQUIRE_OK(Set::declare(set, "t", shape.count, shape.dtype,
                                    shape.count == 301 ? registered.data() : nullptr));
        }
        REQUIRE_OK(ddp_buckets_commit(set));
        const auto place = [&](int t) { return t ? Set::region(set, t).data : registered.data(); };
        for (int step = 0; step < 100; step++) {
            const StepPlan plan = varied_step(step);
            REQUIRE_OK(
                ddp_buckets_begin(set, plan.weight(rank), plan.weight(rank), plan.loss_scale));
            for (int t = 6; t >= 0; t--) {
                if (!plan.uses(t, rank)) continue;
                oracle::fill(place(t), shapes[t].count, shapes[t].dtype, plan.seed + t, rank);
                REQUIRE_OK(ddp_buckets_ready(set, t));
            }
            if (step % 10 == 9) {
                const bool cancels = rank == step % size();
                EXPECT_EQ((cancels ? ddp_buckets_cancel : ddp_buckets_finish)(set, nullptr),
                          cancels ? DDP_OK : DDP_CANCELLED);
                continue;
            }
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            double squares = 0;
            for (int t = 0; t < 7; t++) {
                const auto [count, dtype] = shapes[t];
                expect_weighted_sum(set, t, place(t), shapes[t], plan, size());
                const double scale = dtype == DDP_FLOAT16 ? plan.loss_scale : 1;
                for (size_t i = 0; i < count; i++)
                    squares += std::pow(
                        oracle::to_double(oracle::bits_at(place(t), i, dtype), dtype) / scale, 2);
            }
            EXPECT_NEAR(Set::result(set).sum_of_squares, squares, 1e-9 * squares);
        }
        EXPECT_GE(hooks, 90 * ddp_buckets_count(set));
        ddp_buckets_destroy(set);
    });
}

TEST_P(BytePs, MovesBucketsOfManyStripesAndWindows) {
    const Servers spares(1);
    run([&](OwnedComm &comm, int rank) {
        const std::vector<size_t> counts = {1500001, 70000, 3};
        const Set set(comm, counts, spares.options(DDP_STRATEGY_BYTEPS, 0, 1 << 20));
        for (int step = 1; step <= 2; step++) {
            REQUIRE_OK(ddp_buckets_begin(set, 1, size(), 1));
            for (int t = 2; t >= 0; t--) {
                float *values = set.data(t);
                for (size_t i = 0; i < counts[t]; i += 997) values[i] = (rank + step) * i;
                REQUIRE_OK(ddp_buckets_ready(set, t));
            }
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            const int factor = size() * (size() - 1) / 2 + size() * step;
            for (int t = 2; t >= 0; t--) {
                for (size_t i = 0; i < counts[t]; i += 997)
                    ASSERT_NEAR(set.data(t)[i], factor * i, 1e-6 * factor * i) << t << " at " << i;
            }
        }
    });
}

// Of the data, a spare sums 2(n - 1) / (n^2 + kn - 2k).
TEST(Serving, SparesGetTheSharesOfTheBytePsPaper) {
    for (const auto &[count, share] : {std::pair{2, 6 / 20.0}, {4, 6 / 24.0}, {5, 1 / 5.0}}) {
        const Servers spares(count);
        const size_t values = 400000;
        run_layout("abcd", [&](OwnedComm &comm, int) {
            const Set set(comm, {values}, spares.options(DDP_STRATEGY_BYTEPS));
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        });
        const double expected = 4 * share * values * sizeof(float);
        for (int server = 0; server < count; server++) {
            // A server counts its answers after it has sent them.
            while (spares.load(server).open_sets > 0) continue;
            EXPECT_NEAR(spares.load(server).bytes_received, expected, 0.01 * expected);
            EXPECT_NEAR(spares.load(server).bytes_sent, expected, 0.01 * expected);
        }
    }
}

} // namespace
