#include "devices/rig.h"

#include <dlfcn.h>

#include <cstring>
#include <filesystem>

#include "cuda_double.h"

namespace {

constexpr size_t pinned_bytes = 8 << 20;
constexpr size_t gate_bytes = 64;

void choose_devices(const std::string &way, int rank, const std::string &folder) {
    const std::string own = way == "staged" ? "shared" : "gpu" + std::to_string(rank);
    setenv("LIBDDP_TIMEOUT", "20", 1);
    if (way == "hosts") simulate_hosts(1);
    if (is_real_gpu()) {
        if (const char *path = getenv("DDP_TEST_NCCL")) setenv("LIBDDP_NCCL_LIBRARY", path, 1);
        setenv("NCCL_HOSTID", own.c_str(), 1);
        setenv("NCCL_SOCKET_IFNAME", "lo", 1);
        return;
    }
    setenv("LIBDDP_CUDA_LIBRARY", cuda_double_path(), 1);
    setenv("LIBDDP_NCCL_LIBRARY", NCCL_DOUBLE_PATH, 1);
    setenv("CUDA_DOUBLE_DEVICES", (own + ",other").c_str(), 1);
    setenv("NCCL_DOUBLE_FOLDER", folder.c_str(), 1);
    // Long enough for a missing wait between two streams to show.
    cuda_double_set_lag(50);
}

} // namespace

bool is_real_gpu() { return getenv("DDP_TEST_GPU") != nullptr; }

void *find_in_nccl_double(const char *name) {
    return dlsym(dlopen(NCCL_DOUBLE_PATH, RTLD_NOW), name);
}

Lane::Lane() {
    REQUIRE_OK(gpu_open(0, "a test", &device_));
    REQUIRE_OK(gpu_enter(device_));
    REQUIRE_OK(gpu_stream_create(device_, &options_.stream));
    REQUIRE_OK(gpu_allocate_pinned(device_, pinned_bytes, reinterpret_cast<void **>(&pinned_)));
    pinned_used_ = gate_bytes;
    options_.device_type = DDP_DEVICE_CUDA;
}

Lane::~Lane() {
    for (void *each : allocations_) gpu_free(device_, each);
    gpu_free_pinned(device_, pinned_);
    gpu_stream_destroy(device_, stream());
    gpu_leave(device_);
}

void Lane::synchronize() const { REQUIRE_OK(gpu_stream_synchronize(device_, stream())); }

void Lane::hold() {
    if (!is_real_gpu()) {
        cuda_double_hold(0, stream());
        return;
    }
    using WaitValue = int (*)(void *stream, void *word, uint32_t value, unsigned flags);
    const auto wait_until_at_least = reinterpret_cast<WaitValue>(
        dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuStreamWaitValue32_v2"));
    __atomic_store_n(reinterpret_cast<uint32_t *>(pinned_), 0, __ATOMIC_SEQ_CST);
    ASSERT_EQ(wait_until_at_least(stream(), pinned_, 1, 0), 0);
}

void Lane::release() {
    if (!is_real_gpu()) cuda_double_release(0, stream());
    __atomic_store_n(reinterpret_cast<uint32_t *>(pinned_), 1, __ATOMIC_SEQ_CST);
}

void Lane::upload(void *to, const void *from, size_t bytes) {
    if (bytes == 0) return;
    if (pinned_used_ + bytes > pinned_bytes) {
        synchronize();
        pinned_used_ = gate_bytes;
    }
    std::memcpy(pinned_ + pinned_used_, from, bytes);
    REQUIRE_OK(gpu_copy(device_, to, pinned_ + pinned_used_, bytes, stream()));
    pinned_used_ += bytes;
}

void Lane::download(void *to, const void *from, size_t bytes) const {
    if (bytes > 0) REQUIRE_OK(gpu_copy(device_, to, from, bytes, stream()));
    synchronize();
}

void *Lane::allocate(size_t bytes) {
    REQUIRE_OK(gpu_allocate(device_, bytes + 1, &allocations_.emplace_back()));
    return allocations_.back();
}

float *Lane::floats(size_t count, float value) {
    void *made = allocate(count * sizeof value);
    put(made, Floats(count, value));
    return static_cast<float *>(made);
}

int ranks_of(const std::string &way) { return way == "alone" ? 1 : way == "three" ? 3 : 2; }

void run_way(const std::string &way, const RankBody &body, const ProcessOptions &options,
             const std::function<void(int rank)> &before) {
    const auto folder =
        std::filesystem::temp_directory_path() / ("ddp-devices-" + std::to_string(getpid()));
    std::filesystem::create_directory(folder);
    run_processes(
        ranks_of(way),
        [&](int rank) {
            choose_devices(way, rank, folder);
            if (before) before(rank);
            Lane lane;
            OwnedComm comm = create();
            body(comm, lane, rank);
        },
        options);
    std::filesystem::remove_all(folder);
}

void expect_usable_on(Lane &lane, ddp_comm *comm) {
    const int size = ddp_comm_size(comm);
    float *values = lane.floats(3, static_cast<float>(ddp_comm_rank(comm) + 1));
    REQUIRE_OK(sum_on(lane, comm, values, 3));
    EXPECT_EQ(lane.get<float>(values, 3), Floats(3, static_cast<float>(size * (size + 1)) / 2));
    REQUIRE_OK(ddp_comm_synchronize(comm));
}
