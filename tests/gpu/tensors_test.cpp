// The ddp_tensors functions and the loss scaler on a device, through the ABI.
#include <random>
#include <thread>

#include "gpu/driver_support.h"
#include "kernels/cuda/driver_api.h"
#include "precision/support.h"

namespace {

using AnyDriverTensors = WithAnyDriver;
using AnyDriverScaler = WithAnyDriver;
using DeviceTensors = WithDouble;
using DeviceScaler = WithDouble;
using Floats = std::vector<float>;
using Found = OnDevice<ddp_device_statistics>;

constexpr ddp_device_statistics finite = {0, 0, 0, -1};
constexpr ddp_device_statistics overflowed = {INFINITY, INFINITY, 1, -1};

size_t count_waits() {
    return cuda_double_count_calls("cuCtxSynchronize") +
           cuda_double_count_calls("cuStreamSynchronize") +
           cuda_double_count_calls("cuEventSynchronize");
}

std::string saved(const ddp_scaler *scaler) {
    std::string form(256, 0);
    size_t bytes = 0;
    REQUIRE_OK(ddp_scaler_save(scaler, form.data(), form.size(), &bytes));
    return form.substr(0, bytes);
}

float read_float(const Device &device, const float *there) {
    float value = 0;
    must(gpu_copy(device, &value, there, sizeof value, device.stream));
    must(gpu_stream_synchronize(device, device.stream));
    return value;
}

TEST_F(AnyDriverTensors, ScaleCopyAndAddGiveStatisticsOnBothSides) {
    const Device device;
    const OnDevice<float> values(device, {3, -4});
    const OnDevice<uint16_t> halves(device, {0, 0});
    const Found there(device, {overflowed});
    const ddp_tensor wide = device_tensor(values);
    const ddp_tensor narrow = device_tensor(halves, DDP_FLOAT16);
    auto options = options_for(device);
    auto found = sized<ddp_statistics>();

    REQUIRE_OK(ddp_tensors_scale(&wide, 1, 2, &found, &options));
    EXPECT_EQ(found.sum_of_squares, 100);
    EXPECT_EQ(found.tensor, -1);
    REQUIRE_OK(ddp_tensors_copy(&wide, &narrow, 1, 0.25, nullptr, &options));
    EXPECT_EQ(halves.read(), (std::vector<uint16_t>{0x3e00, 0xc000}));
    options.device_statistics = there.data();
    REQUIRE_OK(ddp_tensors_add(&narrow, &wide, 1, 2, &found, &options));
    EXPECT_EQ(values.read(), (Floats{9, -12}));
    EXPECT_EQ(found.max_abs, 12);
    EXPECT_EQ(there.read()[0].sum_of_squares, 225);
    EXPECT_EQ(there.read()[0].not_finite, 0);
    REQUIRE_OK(ddp_tensors_scale(nullptr, 0, 2, &found, &options));
    EXPECT_EQ(found.sum_of_squares, 0);
}

TEST_F(AnyDriverTensors, NameTheFirstThatIsNotFinite) {
    const Device device;
    const OnDevice<float> good(device, {1});
    const OnDevice<float> bad(device, {1, NAN});
    const ddp_tensor list[] = {device_tensor(good), device_tensor(bad, DDP_FLOAT32, "bias"),
                               device_tensor(bad)};
    const auto options = options_for(device);
    auto found = sized<ddp_statistics>();
    REQUIRE_OK(ddp_tensors_scale(list, 3, 1, &found, &options));
    EXPECT_EQ(found.not_finite, 1);
    EXPECT_EQ(found.tensor, 1);
    EXPECT_STREQ(found.name, "bias");
    EXPECT_EQ(found.sum_of_squares, INFINITY);
}

TEST_F(AnyDriverTensors, ClipAsOnTheHostByStatisticsOfEitherSide) {
    const Device device;
    for (ddp_clip kind : {DDP_CLIP_NORM_2, DDP_CLIP_NORM_INFINITY, DDP_CLIP_VALUE}) {
        for (const Floats &start : {Floats{3, -4, 1}, Floats{0.5, 1}, Floats{9, INFINITY}}) {
            Floats expected = start;
            const ddp_tensor on_host = tensor_of(expected);
            auto found = sized<ddp_statistics>();
            REQUIRE_OK(ddp_tensors_scale(&on_host, 1, 1, &found, nullptr));
            REQUIRE_OK(ddp_tensors_clip(&on_host, 1, kind, 2, &found, nullptr));

            const OnDevice<float> values(device, start);
            const Found there(device, {finite});
            const ddp_tensor tensor = device_tensor(values);
            auto options = options_for(device);
            REQUIRE_OK(ddp_tensors_clip(&tensor, 1, kind, 2, &found, &options));
            EXPECT_EQ(values.read(), expected);
            values.write(start);
            options.device_statistics = there.data();
            REQUIRE_OK(ddp_tensors_scale(&tensor, 1, 1, nullptr, &options));
            REQUIRE_OK(ddp_tensors_clip(&tensor, 1, kind, 2, nullptr, &options));
            EXPECT_EQ(values.read(), expected);
        }
    }
}

TEST_F(AnyDriverTensors, UnscaleWhereverTheScalerAndTheTensorsLie) {
    const Device device;
    const Scaler scaler(12);
    const auto third = static_cast<float>(4.0 / 12);
    for (bool is_moved : {false, true}) {
        auto options = options_for(device);
        if (is_moved) REQUIRE_OK(ddp_scaler_move(scaler, &options, nullptr));
        const OnDevice<float> values(device, {1, 5});
        const ddp_tensor tensor = device_tensor(values);
        options.unscale = scaler;
        REQUIRE_OK(ddp_tensors_scale(&tensor, 1, 4, nullptr, &options));
        EXPECT_EQ(values.read(), (Floats{third, 5 * third}));

        Floats here = {24};
        const ddp_tensor on_host = tensor_of(here);
        options = sized<ddp_call_options>();
        options.unscale = scaler;
        REQUIRE_OK(ddp_tensors_scale(&on_host, 1, 1, nullptr, &options));
        EXPECT_EQ(here[0], 2);
    }
}

TEST_F(AnyDriverTensors, RefuseWhatIsNotOnTheDeviceAndChangeNothing) {
    const Device device;
    const OnDevice<float> values(device, {1, 2, 3, 4, 5, 6, 7, 8});
    Floats here = {1};
    ddp_tensor list[] = {device_tensor(values), tensor_of(here)};
    auto options = options_for(device);
    auto refused = [&](const std::vector<std::string> &parts) {
        return fails_with(ddp_tensors_scale(list, 2, 2, nullptr, &options), DDP_ERROR_ARGUMENT,
                          parts);
    };
    EXPECT_TRUE(refused({"a call for each device", "tensors[1]"}));
    list[1].device_type = DDP_DEVICE_CUDA;
    EXPECT_TRUE(refused({"is host memory", "tensors[1]"}));
    list[1].data = reinterpret_cast<char *>(values.data()) + 2;
    EXPECT_TRUE(refused({"aligned to 4 bytes"}));
    list[1].count = 0;
    ddp_device_statistics on_host = finite;
    options.device_statistics = &on_host;
    EXPECT_TRUE(refused({"device_statistics", "is host memory"}));
    options.device_statistics = reinterpret_cast<ddp_device_statistics *>(values.data() + 1);
    EXPECT_TRUE(refused({"device_statistics", "aligned to 8 bytes"}));
    options = sized<ddp_call_options>();
    EXPECT_TRUE(refused({"a call for each device", "tensors[0]"}));
    options.device_statistics = &on_host;
    EXPECT_TRUE(refused({"on the host takes no"}));
    options = options_for(device);
    EXPECT_TRUE(fails_with(ddp_tensors_clip(list, 1, DDP_CLIP_VALUE, 1, nullptr, &options),
                           DDP_ERROR_ARGUMENT, {"statistics is null"}));
    EXPECT_EQ(values.read()[0], 1);
}

TEST_F(AnyDriverTensors, ThreadsGetTheirOwnStatistics) {
    std::thread threads[4];
    for (int i = 0; i < 4; i++) {
        threads[i] = std::thread([value = static_cast<float>(i + 1)] {
            const Device device;
            const OnDevice<float> values(device, Floats(5000, value));
            const ddp_tensor tensor = device_tensor(values);
            for (int round = 0; round < 20; round++) {
                const auto options = options_for(device, round % 2 ? device.stream : nullptr);
                auto found = sized<ddp_statistics>();
                EXPECT_EQ(ddp_tensors_scale(&tensor, 1, 1, &found, &options), DDP_OK);
                EXPECT_EQ(found.sum_of_squares, 5000 * value * value);
            }
        });
    }
    for (auto &each : threads) each.join();
}

TEST_F(DeviceTensors, ManyStreamsShareScratchInTurn) {
    const Device device;
    const OnDevice<float> values(device, {2});
    const Found there(device, std::vector(12, overflowed));
    const ddp_tensor tensor = device_tensor(values);
    const int before = cuda_double_count_live(0).allocations;
    std::vector<void *> streams;
    for (size_t i = 0; i < there.size(); i++) {
        streams.push_back(cuda_double_stream_create(0));
        if (i == 0) cuda_double_hold(0, streams[0]);
        auto options = options_for(device, streams[i]);
        options.device_statistics = there.data() + i;
        REQUIRE_OK(ddp_tensors_scale(&tensor, 1, 1, nullptr, &options));
    }
    EXPECT_EQ(cuda_double_count_live(0).allocations - before, 8);
    cuda_double_synchronize(0, streams[11]);
    sleep_seconds(0.05);
    EXPECT_FALSE(cuda_double_is_idle(0, streams[8])) << "it has the scratch of the held stream";
    cuda_double_release(0, streams[0]);
    must(gpu_synchronize(device));
    for (const ddp_device_statistics &each : there.read()) EXPECT_EQ(each.sum_of_squares, 4);
}

TEST_F(DeviceTensors, EveryFailedCallIsReportedAndLeavesNothing) {
    const Device device;
    const OnDevice<float> values(device, {2});
    const Found there(device, {finite});
    const ddp_tensor tensor = device_tensor(values);
    auto options = options_for(device);
    REQUIRE_OK(ddp_tensors_scale(&tensor, 1, 1, nullptr, &options));
    options.device_statistics = there.data();
    const cuda_double_census before = cuda_double_count_live(0);
    auto found = sized<ddp_statistics>();
    // Twice, since the calls that create the scratch are made only until they succeed.
    for (int round = 0; round < 2; round++) {
        for (size_t nth = 1;; nth++) {
            cuda_double_fail_call(nullptr, nth, DRIVER_NOT_SUPPORTED);
            const ddp_status status = ddp_tensors_scale(&tensor, 1, 1, &found, &options);
            if (cuda_double_is_failure_pending()) break;
            EXPECT_TRUE(fails_with(status, DDP_ERROR_DEVICE, {"NOT_SUPPORTED"})) << nth;
        }
    }
    cuda_double_fail_call(nullptr, 0, 0);
    EXPECT_EQ(found.sum_of_squares, 4);
    const cuda_double_census after = cuda_double_count_live(0);
    EXPECT_EQ(after.allocations, before.allocations + 1);
    EXPECT_EQ(after.pinned_allocations, before.pinned_allocations + 1);
    EXPECT_EQ(after.events, before.events + 1);
}

TEST_F(AnyDriverScaler, CountsAsOneOnTheHost) {
    const Device device;
    const auto options = options_for(device);
    const Found outcomes(device, {finite, overflowed});
    std::mt19937 random(1);
    for (int32_t hysteresis : {1, 3}) {
        auto state = sized<ddp_scaler_state>();
        state.growth_factor = 1.7;
        state.backoff_factor = 0.3;
        state.max_scale = 5000;
        state.growth_interval = 3;
        state.hysteresis = hysteresis;
        const Scaler here(1000, state);
        const Scaler there(1000, state);
        const float *scale = nullptr;
        REQUIRE_OK(ddp_scaler_move(there, &options, &scale));
        for (int step = 0; step < 200; step++) {
            auto found = sized<ddp_statistics>();
            found.not_finite = random() % 4 == 0;
            REQUIRE_OK(ddp_scaler_update(here, &found));
            const ddp_device_statistics *outcome = outcomes.data() + found.not_finite;
            REQUIRE_OK(step % 5 ? ddp_scaler_update_on_device(there, outcome, &options)
                                : ddp_scaler_update(there, &found));
            if (step % 3 != 0) continue;
            ASSERT_EQ(saved(there), saved(here));
            ASSERT_EQ(read_float(device, scale), here.scale());
        }
        const std::string other = saved(Scaler(7));
        REQUIRE_OK(ddp_scaler_load(there, other.data(), other.size()));
        EXPECT_EQ(read_float(device, scale), 7);
        REQUIRE_OK(ddp_scaler_set_state(there, 9, &state));
        EXPECT_EQ(read_float(device, scale), 9);
        REQUIRE_OK(ddp_scaler_get_state(there, &state));
        EXPECT_EQ(state.hysteresis, hysteresis);
    }
}

TEST_F(AnyDriverScaler, ALaterUpdateSaysThatItIsStuckAndStillCounts) {
    const Device device;
    const auto options = options_for(device);
    const Found outcomes(device, {finite, overflowed});
    auto state = sized<ddp_scaler_state>();
    state.min_scale = 4;
    const Scaler scaler(4, state);
    REQUIRE_OK(ddp_scaler_move(scaler, &options, nullptr));
    for (int step = 0; step < 2; step++)
        REQUIRE_OK(ddp_scaler_update_on_device(scaler, outcomes.data() + 1, &options));
    EXPECT_EQ(scaler.scale(), 4);
    EXPECT_TRUE(fails_with(ddp_scaler_update_on_device(scaler, outcomes.data(), &options),
                           DDP_ERROR_NOT_FINITE, {"floor of 4", "2 steps in a row"}));
    REQUIRE_OK(ddp_scaler_update_on_device(scaler, outcomes.data(), &options));
    REQUIRE_OK(ddp_scaler_get_state(scaler, &state));
    EXPECT_EQ(state.good_steps, 2);
}

TEST_F(DeviceScaler, AStepNeedsNoWaitAndOtherStreamsFollowItsUpdate) {
    const Device device;
    const Scaler scaler(8);
    const OnDevice<float> first(device, {INFINITY});
    const OnDevice<float> second(device, {8});
    const Found there(device, {finite});
    auto options = options_for(device, nullptr);
    REQUIRE_OK(ddp_scaler_move(scaler, &options, nullptr));
    cuda_double_clear_record();
    cuda_double_hold(0, nullptr);

    ddp_tensor tensor = device_tensor(first);
    options.device_statistics = there.data();
    options.unscale = scaler;
    REQUIRE_OK(ddp_tensors_scale(&tensor, 1, 1, nullptr, &options));
    options.unscale = nullptr;
    REQUIRE_OK(ddp_tensors_clip(&tensor, 1, DDP_CLIP_NORM_2, 1, nullptr, &options));
    REQUIRE_OK(ddp_scaler_update_on_device(scaler, there.data(), &options));
    tensor = device_tensor(second);
    options = options_for(device);
    options.unscale = scaler;
    REQUIRE_OK(ddp_tensors_scale(&tensor, 1, 1, nullptr, &options));
    EXPECT_EQ(count_waits(), 0);

    std::thread releaser([] {
        sleep_seconds(0.05);
        cuda_double_release(0, nullptr);
    });
    EXPECT_EQ(scaler.scale(), 4);
    EXPECT_EQ(second.read()[0], 2);
    releaser.join();
}

TEST_F(DeviceScaler, StaysOnItsDevice) {
    const Device other(1);
    const auto elsewhere = options_for(other);
    const Device device(0);
    const auto options = options_for(device);
    const Found there(device, {finite});
    const Scaler scaler(8);
    EXPECT_TRUE(fails_with(ddp_scaler_update_on_device(scaler, there.data(), &options),
                           DDP_ERROR_STATE, {"ddp_scaler_move first"}));
    EXPECT_TRUE(
        fails_with(ddp_scaler_move(scaler, nullptr, nullptr), DDP_ERROR_ARGUMENT, {"no device"}));
    const float *scale = nullptr;
    const float *again = nullptr;
    REQUIRE_OK(ddp_scaler_move(scaler, &options, &scale));
    REQUIRE_OK(ddp_scaler_move(scaler, &options, &again));
    EXPECT_EQ(scale, again);
    EXPECT_TRUE(fails_with(ddp_scaler_move(scaler, &elsewhere, nullptr), DDP_ERROR_ARGUMENT,
                           {"moved to CUDA device 0"}));
    auto unscaling = elsewhere;
    unscaling.unscale = scaler;
    EXPECT_TRUE(fails_with(ddp_tensors_scale(nullptr, 0, 1, nullptr, &unscaling),
                           DDP_ERROR_ARGUMENT, {"moved to CUDA device 0"}));
    EXPECT_TRUE(fails_with(ddp_scaler_update_on_device(scaler, &finite, &options),
                           DDP_ERROR_ARGUMENT, {"host memory"}));
}

TEST_F(DeviceScaler, LeavesNothingAfterAFailedMoveOrAFault) {
    const Device device;
    const auto options = options_for(device);
    REQUIRE_OK(ddp_tensors_scale(nullptr, 0, 1, nullptr, &options));
    const cuda_double_census before = cuda_double_count_live(0);
    {
        const Scaler scaler(8);
        for (size_t nth = 1;; nth++) {
            cuda_double_fail_call(nullptr, nth, DRIVER_OUT_OF_MEMORY);
            const ddp_status status = ddp_scaler_move(scaler, &options, nullptr);
            if (cuda_double_is_failure_pending()) break;
            EXPECT_EQ(status, DDP_ERROR_RESOURCE) << nth;
            EXPECT_TRUE(cuda_double_count_live(0) == before) << nth;
        }
        cuda_double_fail_call(nullptr, 0, 0);
        EXPECT_EQ(scaler.scale(), 8);
        cuda_double_fault(0);
        auto state = sized<ddp_scaler_state>();
        EXPECT_TRUE(
            fails_with(ddp_scaler_get_state(scaler, &state), DDP_ERROR_DEVICE, {"faulted"}));
    }
    EXPECT_TRUE(cuda_double_count_live(0) == before);
}

} // namespace
