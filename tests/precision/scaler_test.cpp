// The loss scaler's rules and its saved form.
#include <cstring>

#include "precision/support.h"

namespace {

ddp_status count(ddp_scaler *scaler, bool overflows) {
    auto statistics = sized<ddp_statistics>();
    statistics.not_finite = overflows;
    return ddp_scaler_update(scaler, &statistics);
}

// 'x' is an overflow, and '.' a good step.
std::vector<double> scales_after(const Scaler &scaler, const std::string &steps) {
    std::vector<double> scales;
    for (char step : steps) {
        REQUIRE_OK(count(scaler, step == 'x'));
        scales.push_back(scaler.scale());
    }
    return scales;
}

Bytes saved_form(const ddp_scaler *scaler) {
    size_t bytes = 0;
    REQUIRE_OK(ddp_scaler_save(scaler, nullptr, 0, &bytes));
    Bytes saved(bytes);
    REQUIRE_OK(ddp_scaler_save(scaler, saved.data(), saved.size(), &bytes));
    return saved;
}

ddp_scaler_state bounded() {
    auto state = sized<ddp_scaler_state>();
    state.growth_factor = 4;
    state.growth_interval = 2;
    state.min_scale = 3;
    state.max_scale = 40;
    state.hysteresis = 2;
    return state;
}

TEST(Scaler, KeepsToItsFloorCeilingAndHysteresis) {
    const Scaler scaler(8, bounded());
    EXPECT_EQ(scales_after(scaler, "x.x....xxxxx.x"),
              (std::vector<double>{8, 8, 8, 8, 32, 32, 40, 40, 20, 10, 5, 3, 3, 3}));
    EXPECT_TRUE(fails_with(count(scaler, true), DDP_ERROR_NOT_FINITE, {"floor of 3", "2 steps"}));
    EXPECT_EQ(scales_after(scaler, ".."), (std::vector<double>{3, 12}));
}

TEST(Scaler, AStaticOneNeverMovesAndADefaultOneNeverReachesZeroOrInfinity) {
    auto state = bounded();
    state.is_static = 1;
    EXPECT_EQ(scales_after(Scaler(3, state), "xxxx...."), std::vector<double>(8, 3));

    const Scaler sinking(1);
    EXPECT_EQ(scales_after(sinking, std::string(126, 'x')).back(), 0x1p-126);
    EXPECT_EQ(count(sinking, true), DDP_ERROR_NOT_FINITE);
    EXPECT_EQ(scales_after(Scaler(0x1p127), std::string(2000, '.')).back(), 0x1p127);
}

TEST(Scaler, BadValuesAreRefusedByNameAndChangeNothing) {
    const Scaler scaler(8, bounded());
    const Bytes before = saved_form(scaler);
    for (double scale : {0.0, -1.0, std::nan(""), HUGE_VAL, 1e39, 1e-39}) {
        ddp_scaler *made = nullptr;
        EXPECT_TRUE(fails_with(ddp_scaler_create(scale, nullptr, &made), DDP_ERROR_ARGUMENT,
                               {": scale is"}));
        EXPECT_EQ(made, nullptr);
        EXPECT_TRUE(fails_with(ddp_scaler_set_state(scaler, scale, nullptr), DDP_ERROR_ARGUMENT,
                               {": scale is"}));
    }
    const auto refuses = [&](auto field, auto value, const std::string &name) {
        auto state = bounded();
        state.*field = value;
        EXPECT_TRUE(fails_with(ddp_scaler_set_state(scaler, 8, &state), DDP_ERROR_ARGUMENT,
                               {": " + name + " is"}));
    };
    refuses(&ddp_scaler_state::growth_factor, 1, "growth_factor");
    refuses(&ddp_scaler_state::backoff_factor, 1, "backoff_factor");
    refuses(&ddp_scaler_state::min_scale, -1, "min_scale");
    refuses(&ddp_scaler_state::min_scale, 9, "scale");
    refuses(&ddp_scaler_state::max_scale, std::nan(""), "max_scale");
    refuses(&ddp_scaler_state::growth_interval, -1, "growth_interval");
    refuses(&ddp_scaler_state::good_steps, -1, "good_steps");
    refuses(&ddp_scaler_state::overflows, -1, "overflows");
    refuses(&ddp_scaler_state::hysteresis, -1, "hysteresis");
    refuses(&ddp_scaler_state::is_static, 2, "is_static");
    EXPECT_TRUE(fails_with(ddp_scaler_update(scaler, nullptr), DDP_ERROR_ARGUMENT, {"statistics"}));
    EXPECT_EQ(saved_form(scaler), before);
}

TEST(Scaler, ALoadedOneGoesOnAsTheSavedOneDoes) {
    for (const char *past : {".", "..x"}) {
        const Scaler first(8, bounded());
        const Scaler second(1);
        scales_after(first, past);
        const Bytes saved = saved_form(first);
        REQUIRE_OK(ddp_scaler_load(second, saved.data(), saved.size()));
        const std::string future = std::string(1, std::string(past).back()) + "...xx..";
        EXPECT_EQ(scales_after(second, future), scales_after(first, future));
    }
}

TEST(Scaler, AnyFlippedBitOrWrongLengthIsRefusedAndChangesNothing) {
    const Bytes saved = saved_form(Scaler(8, bounded()));
    const Scaler scaler(5);
    const Bytes before = saved_form(scaler);
    for (size_t bit = 0; bit < 8 * saved.size(); bit++) {
        Bytes damaged = saved;
        damaged[bit / 8] ^= 1 << bit % 8;
        ASSERT_NE(ddp_scaler_load(scaler, damaged.data(), damaged.size()), DDP_OK) << bit;
        if (bit == 0) EXPECT_PRED2(contains, ddp_last_error(), "magic");
        if (bit == 33) EXPECT_PRED2(contains, ddp_last_error(), "version is 3");
        if (bit == 127) EXPECT_PRED2(contains, ddp_last_error(), "scale is -8");
        if (bit == 128) EXPECT_PRED2(contains, ddp_last_error(), "checksum");
    }
    for (size_t length = 0; length < saved.size() + 9; length++) {
        Bytes cut = saved;
        cut.resize(length);
        if (cut != saved)
            EXPECT_EQ(ddp_scaler_load(scaler, cut.data(), length), DDP_ERROR_ARGUMENT);
    }
    EXPECT_EQ(saved_form(scaler), before);
    size_t bytes = 0;
    Bytes small(8);
    EXPECT_TRUE(fails_with(ddp_scaler_save(scaler, small.data(), small.size(), &bytes),
                           DDP_ERROR_ARGUMENT, {"capacity"}));
}

} // namespace
