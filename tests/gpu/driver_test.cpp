// Loading the driver, and gpu.h on top of it.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "gpu/driver_support.h"
#include "kernels/cuda/driver_api.h"

namespace {

using Loading = WithDouble;
using Contexts = WithDouble;
using Streams = WithDouble;
using Faults = WithDouble;
using AnyDriverLayer = WithAnyDriver;

// As fails_with, for the copy of the inner layers that this program links.
testing::AssertionResult refused(ddp_status status, ddp_status expected, const std::string &part) {
    if (status == expected && contains(status_message(), part)) return testing::AssertionSuccess();
    return testing::AssertionFailure() << status_name(status) << ": " << status_message();
}

ddp_device_info device_info() {
    auto info = sized<ddp_device_info>();
    REQUIRE_OK(ddp_get_device_info(DDP_DEVICE_CUDA, &info));
    return info;
}

ddp_status ask_for_device(int32_t index = 0) {
    auto options = sized<ddp_call_options>();
    options.device_type = DDP_DEVICE_CUDA;
    options.device_index = index;
    return ddp_tensors_scale(nullptr, 0, 2, nullptr, &options);
}

TEST_F(Loading, DescribesTheDriverAndCreatesNoContext) {
    auto plain = sized<ddp_info>();
    REQUIRE_OK(ddp_get_info(&plain));
    EXPECT_EQ(cuda_double_count_calls(nullptr), 0);
    const ddp_device_info info = device_info();
    EXPECT_EQ(info.device_count, 2);
    EXPECT_EQ(info.driver_version, 13000);
    EXPECT_EQ(info.has_kernels, 1);
    EXPECT_PRED2(contains, info.driver, "libcuda_double.so, for CUDA 13.0, with 2 devices");
    EXPECT_EQ(cuda_double_count_calls("cuDevicePrimaryCtxRetain"), 0);
    auto other = sized<ddp_device_info>();
    EXPECT_EQ(ddp_get_device_info(DDP_DEVICE_HOST, &other), DDP_ERROR_UNSUPPORTED);
}

TEST_F(Loading, SaysWhatToInstallWhereTheSystemHasNoDriver) {
    unsetenv("LIBDDP_CUDA_LIBRARY");
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    bool has_driver = dlopen("libcuda.so.1", RTLD_LAZY) != nullptr;
    const char *remedy = has_driver ? "nvidia-smi" : "Install NVIDIA's driver";
    EXPECT_TRUE(fails_with(ask_for_device(), DDP_ERROR_UNSUPPORTED, {"ddp_tensors_scale", remedy}));
    EXPECT_EQ(device_info().device_count, 0);
    EXPECT_EQ(device_info().has_kernels, 0);
    EXPECT_PRED2(contains, device_info().driver, remedy);
}

TEST_F(Loading, BlamesTheSettingForALibraryThatIsNoDriver) {
    setenv("LIBDDP_CUDA_LIBRARY", "libc.so.6", 1);
    EXPECT_TRUE(fails_with(ask_for_device(), DDP_ERROR_SETTING,
                           {"LIBDDP_CUDA_LIBRARY is wrong", "no function cuDriverGetVersion"}));
}

TEST_F(Loading, RefusesAnOldDriver) {
    setenv("CUDA_DOUBLE_VERSION", "11080", 1);
    EXPECT_TRUE(fails_with(ask_for_device(), DDP_ERROR_SETTING, {"CUDA 11.8, which is too old"}));
    EXPECT_EQ(cuda_double_count_calls(nullptr), 0);
}

TEST_F(Loading, SaysThatNoDeviceIsVisible) {
    setenv("CUDA_DOUBLE_DEVICES", "none", 1);
    EXPECT_TRUE(fails_with(ask_for_device(), DDP_ERROR_UNSUPPORTED, {"CUDA_VISIBLE_DEVICES"}));
}

TEST_F(Loading, RefusesAnIndexThatItDoesNotHave) {
    EXPECT_TRUE(fails_with(ask_for_device(2), DDP_ERROR_ARGUMENT, {"device 2", "from 0 to 1"}));
    EXPECT_TRUE(fails_with(ask_for_device(-1), DDP_ERROR_ARGUMENT, {"device -1"}));
}

// Which of the two this build shows depends on whether it found nvcc.
TEST_F(Loading, SaysWhyTheKernelsCannotBeUsed) {
    cuda_double_require_fatbin();
    setenv("CUDA_DOUBLE_VERSION", "12000", 1);
    auto info = sized<ddp_info>();
    REQUIRE_OK(ddp_get_info(&info));
    EXPECT_EQ((info.capabilities & DDP_CAPABILITY_CUDA_KERNELS) != 0, NVCC_VERSION > 0);
    if (NVCC_VERSION / 1000 == 12) {
        EXPECT_EQ(ask_for_device(), DDP_OK);
        return;
    }
    const char *cause = NVCC_VERSION > 0 ? "driver is for CUDA 12" : "built without CUDA kernels";
    EXPECT_TRUE(fails_with(ask_for_device(), DDP_ERROR_UNSUPPORTED, {cause, "nvcc"}));
    EXPECT_EQ(device_info().has_kernels, 0);
    EXPECT_PRED2(contains, device_info().kernels, cause);
}

TEST_F(Loading, NamesADeviceThatNoKernelFits) {
    cuda_double_fail_call("cuModuleLoadData", 1, DRIVER_NO_BINARY_FOR_GPU);
    EXPECT_TRUE(
        fails_with(ask_for_device(), DDP_ERROR_UNSUPPORTED, {"is sm_90", "sm_80 or later"}));
}

TEST_F(Loading, RefusesAForkedChild) {
    REQUIRE_OK(ask_for_device());
    pid_t child = fork();
    if (child == 0) _exit(fails_with(ask_for_device(), DDP_ERROR_FORKED, {"Spawn"}) ? 0 : 1);
    int outcome = -1;
    waitpid(child, &outcome, 0);
    EXPECT_EQ(outcome, 0);
}

TEST_F(Contexts, OnlyTheDeviceThatIsAskedForIsTouched) {
    setenv("CUDA_DOUBLE_DEVICES", "a,second,c", 1);
    std::thread threads[4];
    for (auto &each : threads) each = std::thread([] { EXPECT_EQ(ask_for_device(1), DDP_OK); });
    for (auto &each : threads) each.join();
    EXPECT_EQ(cuda_double_count_calls("cuDevicePrimaryCtxRetain"), 1);
    EXPECT_EQ(cuda_double_count_calls("cuModuleLoadData"), 1);
    EXPECT_EQ(cuda_double_count_live(1).retained_contexts, 1);
    EXPECT_STREQ(reinterpret_cast<const char *>(gpu_uuid(Device(1))), "second");
}

TEST_F(Contexts, NestAndAreNotPushedWhenCurrent) {
    {
        const Device first(0);
        const Device second(1);
        cuda_double_clear_record();
        must(gpu_enter(second));
        EXPECT_EQ(cuda_double_count_calls("cuCtxPushCurrent"), 0);
        must(gpu_enter(first));
        EXPECT_EQ(cuda_double_current_device(), 0);
        gpu_leave(first);
        gpu_leave(second);
        EXPECT_EQ(cuda_double_current_device(), 1);
    }
    EXPECT_EQ(cuda_double_current_device(), -1);
}

TEST_F(Contexts, AnotherDevicesMemoryAndStreamsAreRefused) {
    const Device other(1);
    const OnDevice<float> theirs(other, {1});
    const Device device(0);
    EXPECT_TRUE(refused(gpu_check_memory(device, theirs.data(), 4, "f", "in"), DDP_ERROR_ARGUMENT,
                        "on CUDA device 1, but the call is for device 0"));
    EXPECT_TRUE(refused(gpu_check_stream(device, other.stream, "f"), DDP_ERROR_ARGUMENT, "stream"));
    gpu *owner = nullptr;
    must(gpu_open_owner(theirs.data(), "f", &owner));
    EXPECT_EQ(gpu_index(owner), 1);
}

TEST_F(AnyDriverLayer, KnowsItsMemory) {
    const Device device;
    const OnDevice<char> memory(device, std::vector<char>(4 << 20));
    char pageable[8] = {};
    void *pinned = nullptr;
    must(gpu_allocate_pinned(device, 8, &pinned));
    auto check = [&](const void *data, size_t bytes) {
        return gpu_check_memory(device, data, bytes, "f", "in");
    };
    EXPECT_EQ(check(memory.data() + 1, memory.size() - 1), DDP_OK);
    EXPECT_EQ(check(nullptr, 0), DDP_OK);
    EXPECT_TRUE(refused(check(pageable, 8), DDP_ERROR_ARGUMENT, "host memory"));
    EXPECT_TRUE(refused(check(pinned, 8), DDP_ERROR_ARGUMENT, "host memory"));
    EXPECT_TRUE(refused(check(memory.data(), size_t{1} << 40), DDP_ERROR_ARGUMENT, "ends after"));
    EXPECT_TRUE(refused(check(memory.data(), SIZE_MAX), DDP_ERROR_ARGUMENT, "ends after"));
    gpu *owner = nullptr;
    EXPECT_TRUE(refused(gpu_open_owner(pageable, "f", &owner), DDP_ERROR_ARGUMENT, "host memory"));
    // A new thread has no current context.
    std::thread([&] { EXPECT_EQ(gpu_open_owner(memory.data(), "f", &owner), DDP_OK); }).join();
    EXPECT_EQ(owner, device.handle);
    gpu_free_pinned(device, pinned);
}

TEST_F(AnyDriverLayer, SaysHowMuchMemoryIsFree) {
    const Device device;
    void *data = nullptr;
    EXPECT_TRUE(refused(gpu_allocate(device, size_t{1} << 42, &data), DDP_ERROR_RESOURCE,
                        "4398046511104 bytes are needed, and"));
    EXPECT_EQ(gpu_check_health(device), DDP_OK);
}

TEST_F(AnyDriverLayer, MarksAndStoresReachPinnedMemory) {
    const Device device;
    void *pinned = nullptr;
    must(gpu_allocate_pinned(device, 12, &pinned));
    auto *words = static_cast<uint32_t *>(pinned);
    words[0] = UINT32_MAX;
    words[2] = 5;
    EXPECT_FALSE(gpu_mark_is_passed(words, 1));
    must(gpu_store(device, &words[1], 0x01020304, device.stream));
    must(gpu_zero(device, &words[2], 4, device.stream));
    must(gpu_mark_set(device, words, 1, device.stream));
    while (!gpu_mark_is_passed(words, 1)) std::this_thread::yield();
    EXPECT_TRUE(gpu_mark_is_passed(words, UINT32_MAX));
    EXPECT_EQ(words[1], 0x01020304);
    EXPECT_EQ(words[2], 0);
    gpu_free_pinned(device, pinned);
}

TEST_F(Streams, MarksWorkWithoutStreamWrites) {
    const Device device;
    void *pinned = nullptr;
    must(gpu_allocate_pinned(device, 4, &pinned));
    auto *mark = static_cast<gpu_mark *>(pinned);
    *mark = 0;
    cuda_double_fail_call("cuStreamWriteValue32", 1, DRIVER_NOT_SUPPORTED);
    cuda_double_hold(0, device.stream);
    must(gpu_mark_set(device, mark, 1, device.stream));
    must(gpu_mark_set(device, mark, 2, device.stream));
    EXPECT_FALSE(gpu_mark_is_passed(mark, 1));
    cuda_double_release(0, device.stream);
    cuda_double_synchronize(0, device.stream);
    EXPECT_TRUE(gpu_mark_is_passed(mark, 2));
    EXPECT_EQ(cuda_double_count_calls("cuStreamWriteValue32"), 1);
    gpu_free_pinned(device, pinned);
}

TEST_F(Streams, OnlyAnEventOrdersTwo) {
    const Device device;
    EXPECT_LT(cuda_double_stream_priority(device.stream), 0);
    const OnDevice<uint32_t> words(device, {1, 0, 0});
    gpu_event *stored = nullptr;
    must(gpu_event_create(device, &stored));
    cuda_double_hold(0, nullptr);
    must(gpu_store(device, words.data(), 2, nullptr));
    must(gpu_event_record(device, stored, nullptr));
    must(gpu_copy(device, words.data() + 1, words.data(), 4, device.stream));
    must(gpu_stream_synchronize(device, device.stream));
    must(gpu_stream_wait(device, device.stream, stored));
    must(gpu_copy(device, words.data() + 2, words.data(), 4, device.stream));
    gpu_event_destroy(device, stored);
    cuda_double_release(0, nullptr);
    EXPECT_EQ(words.read(), (std::vector<uint32_t>{2, 1, 2}));
}

TEST_F(Streams, OneThatCapturesIsRefused) {
    const Device device;
    EXPECT_EQ(gpu_check_stream(device, device.stream, "f"), DDP_OK);
    cuda_double_set_capturing(0, device.stream, true);
    EXPECT_TRUE(
        refused(gpu_check_stream(device, device.stream, "f"), DDP_ERROR_UNSUPPORTED, "CUDA graph"));
    cuda_double_fail_call("cuStreamIsCapturing", 1, DRIVER_CAPTURE_IMPLICIT);
    EXPECT_EQ(gpu_check_stream(device, nullptr, "f"), DDP_ERROR_UNSUPPORTED);
}

// With the real driver, this shows that an idle stream learns of another's fault.
TEST_F(AnyDriverLayer, NoticesAFaultWithoutWaitingForItsStream) {
    const Device device;
    EXPECT_EQ(gpu_check_health(device), DDP_OK);
    const gpu_segment nowhere = {nullptr, nullptr, 16, DDP_UINT8, DDP_UINT8};
    must(gpu_move(device, &nowhere, 1, device.stream));
    ddp_status status = DDP_OK;
    for (int tries = 0; tries < 3000 && status == DDP_OK; tries++) {
        sleep_seconds(0.01);
        status = gpu_check_health(device);
    }
    EXPECT_TRUE(refused(status, DDP_ERROR_DEVICE, "A kernel of this process has faulted"));
}

TEST_F(Faults, AFailedOpenLeavesNothingAndCanBeRepeated) {
    device_info();
    for (const char *call : {"cuDeviceGetUuid", "cuDevicePrimaryCtxRetain",
                             "cuCtxGetStreamPriorityRange", "cuStreamCreateWithPriority"}) {
        cuda_double_fail_call(call, 1, DRIVER_OUT_OF_MEMORY);
        EXPECT_TRUE(fails_with(ask_for_device(), DDP_ERROR_RESOURCE, {"OUT_OF_MEMORY"})) << call;
        EXPECT_TRUE(cuda_double_count_live(-1) == cuda_double_census{}) << call;
        EXPECT_EQ(cuda_double_current_device(), -1);
    }
    cuda_double_fail_call("cuModuleGetFunction", 3, DRIVER_OUT_OF_MEMORY);
    EXPECT_EQ(ask_for_device(), DDP_ERROR_RESOURCE);
    EXPECT_EQ(cuda_double_count_calls("cuModuleUnload"), 1);
    EXPECT_EQ(ask_for_device(), DDP_OK);
}

} // namespace
