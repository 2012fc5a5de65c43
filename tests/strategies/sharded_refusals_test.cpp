// Misuse of a set that holds parameters, and ranks that disagree about it.
#include "strategies/model.h"

namespace {

const std::vector<Shape> two_tensors = {{40}, {9}};

ddp_status update_with(ddp_buckets *set, const ddp_optimizer &group,
                       const int32_t *group_of = nullptr) {
    return ddp_buckets_update(set, &group, 1, group_of, nullptr);
}

TEST(ShardedRefusals, OptionsThatCannotWork) {
    run_ranks(1, [](Comm &comm, int) {
        const auto refuses = [&](const char *part, void (*change)(ddp_buckets_options &)) {
            ddp_buckets_options options = with_strategy(DDP_STRATEGY_SHARDED);
            change(options);
            ddp_buckets *set = nullptr;
            return fails_with(ddp_buckets_create(comm, &options, &set), DDP_ERROR_ARGUMENT, {part});
        };
        EXPECT_TRUE(refuses("strategy is unknown", [](auto &o) { o.strategy = 99; }));
        EXPECT_TRUE(refuses("only for a parameter server", [](auto &o) { o.staleness = 2; }));
        EXPECT_TRUE(refuses("on_bucket", [](auto &o) { o.on_bucket = [](void *, int32_t) {}; }));
        EXPECT_TRUE(refuses("reduce", [](auto &o) {
            o.reduce = [](void *, const ddp_region *) -> ddp_status { return DDP_OK; };
        }));
        const Set plain(comm, {4});
        EXPECT_TRUE(fails_with(update_with(plain, sgd(1)), DDP_ERROR_STATE, {"no parameters"}));
        EXPECT_EQ(ddp_buckets_state_bytes(plain), 0U);
        EXPECT_EQ(update_with(nullptr, sgd(1)), DDP_ERROR_ARGUMENT);
    });
}

TEST(ShardedRefusals, BadSettingsOnAllRanksLoseNothing) {
    run_ranks(2, [](Comm &comm, int) {
        Model model(comm, two_tensors, with_strategy(DDP_STRATEGY_SHARDED));
        model.step();
        const auto refuses = [&](const char *part, const ddp_optimizer &group) {
            return fails_with(update_with(model, group), DDP_ERROR_ARGUMENT, {part});
        };
        ddp_optimizer odd = adam(DDP_ADAM, 1);
        odd.beta2 = 1;
        EXPECT_TRUE(refuses("beta2 is 1", odd));
        odd = adam(DDP_ADAM, 1);
        odd.momentum = 0.9;
        EXPECT_TRUE(refuses("Adam takes beta1", odd));
        EXPECT_TRUE(refuses("SGD takes momentum", adam(DDP_SGD, 1)));
        EXPECT_TRUE(refuses("kind must be", adam(0, 1)));
        EXPECT_TRUE(refuses("learning_rate is nan", sgd(NAN)));
        EXPECT_TRUE(refuses("weight_decay is -1", sgd(1, 0, -1)));
        EXPECT_TRUE(refuses("nesterov needs", sgd(1, 0, 0, true)));
        odd = sgd(1);
        odd.set = 1 << 20;
        EXPECT_TRUE(fails_with(update_with(model, odd), DDP_ERROR_UNSUPPORTED, {"upgrade"}));
        const int32_t beyond[] = {0, 1};
        EXPECT_TRUE(
            fails_with(update_with(model, sgd(1), beyond), DDP_ERROR_ARGUMENT, {"group_of[1]"}));

        // Zero is Adam's default, unless its bit says otherwise.
        ddp_optimizer brief = sgd(0.1);
        brief.kind = DDP_ADAM;
        REQUIRE_OK(update_with(model, brief));
        model.update_reference({adam(DDP_ADAM, 0.1)});
        model.step({1});
        EXPECT_TRUE(refuses("has the state of Adam", sgd(1, 0.9)));
        brief.set = DDP_OPTIMIZER_SET_BETA1;
        REQUIRE_OK(update_with(model, brief));
        ddp_optimizer meant = adam(DDP_ADAM, 0.1);
        meant.beta1 = 0;
        model.update_reference({meant});
        model.expect_like_one_process(1e-6);
    });
}

TEST(ShardedRefusals, CallsOutOfOrder) {
    run_ranks(2, [](Comm &comm, int) {
        Model model(comm, two_tensors, with_strategy(DDP_STRATEGY_SHARDED));
        EXPECT_TRUE(fails_with(update_with(model, sgd(1)), DDP_ERROR_STATE, {"no gradient"}));
        model.backward({});
        EXPECT_TRUE(fails_with(update_with(model, sgd(1)), DDP_ERROR_STATE, {"a step is open"}));
        auto state = sized<ddp_optimizer_state>();
        EXPECT_EQ(ddp_buckets_gather_state(model, 0, &state), DDP_ERROR_STATE);
        REQUIRE_OK(ddp_buckets_finish(model, nullptr));
        EXPECT_EQ(ddp_buckets_gather_state(model, 2, &state), DDP_ERROR_ARGUMENT);
        model.clip(DDP_CLIP_VALUE, 0.01);
        EXPECT_TRUE(fails_with(ddp_buckets_clip(model, DDP_CLIP_NORM_2, 1, nullptr),
                               DDP_ERROR_STATE, {"Clip by the norm first"}));
        auto without_norm = sized<ddp_statistics>();
        REQUIRE_OK(ddp_buckets_statistics(model, &without_norm));
        ddp_scaler *scaler = nullptr;
        REQUIRE_OK(ddp_scaler_create(8, nullptr, &scaler));
        EXPECT_EQ(ddp_scaler_update(scaler, &without_norm), DDP_OK) << ddp_last_error();
        ddp_scaler_destroy(scaler);
        model.update({sgd(1)});
        EXPECT_TRUE(fails_with(update_with(model, sgd(1)), DDP_ERROR_STATE, {"has been applied"}));
        EXPECT_EQ(ddp_buckets_clip(model, DDP_CLIP_VALUE, 1, nullptr), DDP_ERROR_STATE);
        model.expect_like_one_process(1e-6);
    });
}

TEST(ShardedRefusals, ARankWithAnotherRateOrClippingIsNamedAndNoParameterChanges) {
    run_ranks(3, [](Comm &job, int rank) {
        for (int odd : {0, 2}) {
            const OwnedComm comm = duplicate(job);
            Model model(comm, two_tensors, with_strategy(DDP_STRATEGY_SHARDED));
            const Bytes before = model.parameter_bits();
            model.step();
            REQUIRE_OK(barrier(job));
            if (rank == odd && odd == 2) model.clip(DDP_CLIP_NORM_2, 0.5);
            EXPECT_TRUE(fails_with(update_with(model, sgd(rank == odd && odd == 0 ? 0.2 : 0.1)),
                                   DDP_ERROR_MISMATCH, {"learning rate"}));
            EXPECT_EQ(failure_report(comm).rank, odd);
            EXPECT_EQ(model.parameter_bits(), before);
        }
    });
}

TEST(ShardedRefusals, ARankThatAloneSkipsTheUpdateIsNoticed) {
    run_ranks(2, [](Comm &comm, int rank) {
        Model model(comm, two_tensors, with_strategy(DDP_STRATEGY_SHARDED));
        model.step();
        if (rank == 1) REQUIRE_OK(ddp_buckets_begin(model, 1, 1, 1));
        EXPECT_TRUE(
            fails_with(rank == 0 ? update_with(model, sgd(1)) : ddp_buckets_finish(model, nullptr),
                       DDP_ERROR_MISMATCH, {"update of step 1", "end of step 2"}));
    });
}

TEST(ShardedRefusals, RanksWithDifferentStrategies) {
    run_ranks(2, [](Comm &comm, int rank) {
        const auto options = with_strategy(rank ? DDP_STRATEGY_SHARDED : DDP_STRATEGY_ALLREDUCE);
        ddp_buckets *set = nullptr;
        REQUIRE_OK(ddp_buckets_create(comm, &options, &set));
        EXPECT_TRUE(fails_with(ddp_buckets_commit(set), DDP_ERROR_MISMATCH,
                               {"with the sharded strategy, on rank 1", "plain on rank 0"}));
        ddp_buckets_destroy(set);
    });
}

} // namespace
