// The sharded optimizer against one process in float64.
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <numeric>

#include "strategies/model.h"
#include "support/census.h"

namespace {

const std::vector<Shape> ragged = {{301}, {1}, {0}, {67, DDP_FLOAT64}, {17}, {523}, {5}};
const std::vector<Shape> with_halves = {{131, DDP_BFLOAT16}, {45}, {1203, DDP_FLOAT16}};

class Sharded : public LayoutTest {};
INSTANTIATE_LAYOUTS(Sharded, "a", "aa", "aaa", "aaaa", "ab", "abc", "abab");

TEST_P(Sharded, FollowsOneProcessForAHundredSteps) {
    run([](OwnedComm &comm, int) {
        for (ddp_strategy strategy : {DDP_STRATEGY_SHARDED, DDP_STRATEGY_SHARDED_GRADIENTS}) {
            Model model(comm, ragged, with_strategy(strategy));
            for (int step = 0; step < 100; step++) {
                StepPlan plan{static_cast<uint64_t>(step), step % 2 ? 4.0 : 1.0};
                plan.weight = [&](int of) { return (of + step) % 5; };
                plan.uses = [&](int t, int of) { return t == 4 ? step % 3 : (t + of + step) % 7; };
                model.step(plan);
                const double squares = model.reference_sum_of_squares();
                EXPECT_NEAR(Set::result(model).sum_of_squares, squares, 1e-5 * squares);
                if (step % 4 == 1) model.clip(DDP_CLIP_NORM_2, 3);
                if (step % 8 < 2) model.clip(DDP_CLIP_VALUE, 0.1);
                const double rate = 0.01 / (1 + step / 20.0);
                model.update({adam(DDP_ADAMW, rate, 0.1), sgd(rate, 0.9, 0.01, true),
                              adam(DDP_ADAM, rate, 0.1), sgd(rate, 0.5, 0, false, 0.3)},
                             {0, 1, 0, 2, 3, 1, step % 2 ? -1 : 0}, step % 2);
            }
            model.expect_like_one_process(2e-5);
        }
    });
}

TEST_P(Sharded, MastersKeepUpdatesThatSixteenBitsWouldLose) {
    run([](OwnedComm &comm, int) {
        Model model(comm, with_halves, with_strategy(DDP_STRATEGY_SHARDED));
        const Bytes before = model.parameter_bits();
        for (int step = 0; step < 100; step++) {
            model.step({0, 8});
            if (step % 2) model.clip(DDP_CLIP_VALUE, 0.125);
            model.update({sgd(4e-4)});
        }
        EXPECT_NE(model.parameter_bits(), before);
        model.expect_like_one_process(1.5e-4);

        // As when the host loads weights: the parameter wins over a master that it has left.
        const ddp_region bfloat16s = model.parameter(0);
        std::fill_n(static_cast<uint16_t *>(bfloat16s.data), bfloat16s.count, 0x4040);
        model.reference[0].values.assign(bfloat16s.count, 3);
        model.step({1, 8});
        model.update({sgd(4e-4)});
        model.expect_like_one_process(1.5e-4);
    });
}

TEST_P(Sharded, TheHostsOwnOptimizerGetsEachElementOnceAndClipped) {
    run([](OwnedComm &comm, int) {
        const std::vector<Shape> shapes = {{301}, {1}, {0}, {523}, {90001}};
        Model model(comm, shapes, with_strategy(DDP_STRATEGY_SHARDED_GRADIENTS));
        std::vector<ddp_shard> shards; // asked for once, after the first clipping
        for (uint64_t step = 0; step < 3; step++) {
            model.step({step});
            model.clip(DDP_CLIP_NORM_2, 100);
            model.clip(DDP_CLIP_VALUE, 0.3);
            while (shards.size() < shapes.size()) shards.push_back(model.shard(shards.size()));
            for (const ddp_shard &own : shards) {
                for (size_t i = 0; i < own.count; i++)
                    static_cast<float *>(own.parameter)[i] -= static_cast<float *>(own.gradient)[i];
            }
            REQUIRE_OK(ddp_buckets_update(model, nullptr, 0, nullptr, nullptr));
            model.update_reference({sgd(1)});
        }
        for (ReferenceTensor &tensor : model.reference) tensor.updates = 0;
        model.expect_like_one_process(1e-5);
        EXPECT_EQ(ddp_buckets_state_bytes(model), 0U);
        EXPECT_EQ(shards[4].parameter,
                  static_cast<float *>(model.parameter(4).data) + shards[4].offset);
    });
}

TEST_P(Sharded, AnOverflowInOneShardIsKnownToAllRanks) {
    run([](OwnedComm &comm, int rank) {
        Model model(comm, ragged, with_strategy(DDP_STRATEGY_SHARDED_GRADIENTS));
        model.backward({}, [&](int tensor, void *gradient) {
            if (tensor == 5 && rank == 0) static_cast<float *>(gradient)[522] = INFINITY;
        });
        REQUIRE_OK(ddp_buckets_finish(model, nullptr));
        auto found = sized<ddp_statistics>();
        REQUIRE_OK(ddp_buckets_statistics(model, &found));
        EXPECT_EQ(found.not_finite, 1);
        EXPECT_STREQ(found.name, "t5");

        model.backward({1});
        const ddp_status ended = (rank == 0 ? ddp_buckets_cancel : ddp_buckets_finish)(model, {});
        EXPECT_EQ(ended, rank == 0 ? DDP_OK : DDP_CANCELLED);
        model.step({2});
        model.update({adam(DDP_ADAM, 0.01)});
        model.expect_like_one_process(1e-5);
    });
}

class ShardedHosts : public LayoutTest {};
INSTANTIATE_LAYOUTS(ShardedHosts, "aaa", "aabcd_relays");

TEST_P(ShardedHosts, GatheredStateGoesOnAtAnotherSizeWithTheSameBits) {
    run([](OwnedComm &comm, int rank) {
        std::vector<Shape> shapes = ragged;
        shapes.insert(shapes.end(), with_halves.begin(), with_halves.end());
        std::vector<int32_t> group_of(shapes.size());
        group_of[5] = group_of[7] = 1;
        // One rank has all the weight, so that the sum does not depend on the size.
        const auto train = [&](Model &model, uint64_t from, uint64_t to) {
            for (uint64_t step = from; step < to; step++) {
                model.step({step, 1, [](int of) { return of == 0; }});
                model.update({adam(DDP_ADAMW, 0.01, 0.1), sgd(0.01, 0.9, 0, false, 0.5)}, group_of);
            }
        };
        const OwnedComm fewer = split(comm, rank < 2 ? 0 : 1, rank);
        for (uint64_t saved_at : {0, 3}) {
            Model unbroken(comm, shapes, with_strategy(DDP_STRATEGY_SHARDED));
            Model resumed(fewer, shapes, with_strategy(DDP_STRATEGY_SHARDED_GRADIENTS, 4096));
            train(resumed, 50, 52); // state that loading must replace
            train(unbroken, 0, saved_at);
            for (size_t t = 0; t < shapes.size(); t++) resumed.load(t, unbroken.gather(t));
            EXPECT_EQ(resumed.parameter_bits(), unbroken.parameter_bits());
            train(unbroken, saved_at, 6);
            train(resumed, saved_at, 6);
            for (size_t t = 0; t < shapes.size(); t++)
                EXPECT_TRUE(resumed.gather(t) == unbroken.gather(t)) << "tensor " << t;
        }
    });
}

TEST_P(ShardedHosts, EachRankKeepsAnEvenShareOfTheState) {
    run([](OwnedComm &comm, int) {
        // Each in a bucket of seven cache lines, which neither number of ranks divides.
        Model model(comm, std::vector<Shape>(60, {112}), with_strategy(DDP_STRATEGY_SHARDED, 448));
        model.step();
        model.update({adam(DDP_ADAM, 0.01)});
        EXPECT_EQ(ddp_buckets_state_bytes(model), sizeof(float) * 2 * 60 * 112 / size());
    });
}

TEST_P(ShardedHosts, CompressedGradientsStayNearTheExactOnes) {
    run([](OwnedComm &comm, int) {
        ddp_buckets_options options = with_strategy(DDP_STRATEGY_SHARDED);
        options.compression = DDP_BFLOAT16;
        options.error_feedback = 1;
        Model model(comm, {{1003}, {7}}, options);
        for (int step = 0; step < 40; step++) {
            model.step({1});
            model.update({sgd(0.01)});
        }
        model.expect_like_one_process(2e-4);
    });
}

TEST_P(ShardedHosts, ARankThatDiesBeforeTheUpdateIsNamed) {
    run(
        [](OwnedComm &comm, int rank) {
            Model model(comm, ragged, with_strategy(DDP_STRATEGY_SHARDED));
            const Bytes before = model.parameter_bits();
            model.backward({});
            ddp_status status = ddp_buckets_finish(model, nullptr);
            if (rank == 1) raise(SIGKILL);
            const ddp_optimizer group = sgd(0.1);
            if (status == DDP_OK) status = ddp_buckets_update(model, &group, 1, nullptr, nullptr);
            EXPECT_TRUE(fails_with(status, DDP_ERROR_PEER_LOST, {rank_name(1)}));
            EXPECT_EQ(model.parameter_bits(), before);
        },
        {{1}});
}

double resident_share(const ddp_region &region) {
    const size_t bytes = region.count * sizeof(float);
    std::vector<unsigned char> pages(bytes / getpagesize());
    EXPECT_EQ(mincore(region.data, bytes, pages.data()), 0);
    return std::count(pages.begin(), pages.end(), 1) / static_cast<double>(pages.size());
}

TEST(ShardedGradients, OnlyTheRanksOwnStayInMemory) {
    run_ranks(4, [](Comm &comm, int) {
        for (ddp_strategy strategy : {DDP_STRATEGY_SHARDED, DDP_STRATEGY_SHARDED_GRADIENTS}) {
            const Set set(comm, {1 << 20}, with_strategy(strategy));
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            set.produce(0, 1);
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            EXPECT_EQ(Set::result(set).sum_of_squares, 1 << 20);
            EXPECT_EQ(resident_share(Set::region(set, 0)),
                      strategy == DDP_STRATEGY_SHARDED ? 1 : 0.25);
        }
    });
}

} // namespace
