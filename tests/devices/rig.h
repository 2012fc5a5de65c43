// Ranks with a device each: the doubles', or with DDP_TEST_GPU=1 one real GPU that they share.
#ifndef DDP_TESTS_DEVICES_RIG_H
#define DDP_TESTS_DEVICES_RIG_H

#include "core/layouts.h"
#include "nccl_double/nccl_double.h"

extern "C" {
#include "kernels/cuda/gpu.h"
}

bool is_real_gpu();

// The double of NCCL is not linked, since its functions would take the place of the real ones.
void *find_in_nccl_double(const char *name);
#define NCCL_DOUBLE(control)                                                                       \
    reinterpret_cast<decltype(&nccl_double_##control)>(find_in_nccl_double("nccl_"                 \
                                                                           "double_" #control))

// A stream of the test's own, on device 0, which stays entered on this thread.
class Lane {
  public:
    Lane();
    ~Lane();
    Lane(const Lane &) = delete;
    Lane &operator=(const Lane &) = delete;
    gpu *device() const { return device_; }
    void *stream() const { return options_.stream; }
    const ddp_call_options *options() const { return &options_; }
    void synchronize() const;

    // In between, the stream starts nothing.
    void hold();
    void release();

    // The first only enqueues, and the second waits for the stream.
    void upload(void *to, const void *from, size_t bytes);
    void download(void *to, const void *from, size_t bytes) const;

    template <typename T> void put(void *to, const std::vector<T> &values) {
        upload(to, values.data(), values.size() * sizeof(T));
    }
    template <typename T> std::vector<T> get(const void *from, size_t count) const {
        std::vector<T> values(count);
        download(values.data(), from, count * sizeof(T));
        return values;
    }

    // These live as long as the lane.
    void *allocate(size_t bytes);
    float *floats(size_t count, float value);

  private:
    gpu *device_ = nullptr;
    ddp_call_options options_ = sized<ddp_call_options>();
    char *pinned_ = nullptr;
    size_t pinned_used_ = 0;
    std::vector<void *> allocations_;
};

using Floats = std::vector<float>;

// "nccl" and "staged" have two ranks, "alone" has one, "three" has three on NCCL, and "hosts" is as
// "nccl" with the network between the ranks.
int ranks_of(const std::string &way);

using RankBody = std::function<void(OwnedComm &comm, Lane &lane, int rank)>;
void run_way(const std::string &way, const RankBody &body, const ProcessOptions &options = {},
             const std::function<void(int rank)> &before = {});

class WayTest : public testing::TestWithParam<const char *> {
  protected:
    static int size() { return ranks_of(GetParam()); }
    static bool is_staged() { return GetParam() == std::string("staged"); }
    static void run(const RankBody &body, const ProcessOptions &options = {}) {
        run_way(GetParam(), body, options);
    }
};

#define INSTANTIATE_WAYS(suite, ...)                                                               \
    INSTANTIATE_TEST_SUITE_P(                                                                      \
        Ways, suite, testing::ValuesIn(std::vector<const char *>{__VA_ARGS__}), name_of_layout)

inline ddp_status sum_on(const Lane &lane, ddp_comm *comm, float *values, size_t count,
                         ddp_work **work = nullptr) {
    return ddp_allreduce(comm, values, values, count, DDP_FLOAT32, DDP_SUM, lane.options(), work);
}

// Collective. Fails unless a small allreduce on the device gives the right sum.
void expect_usable_on(Lane &lane, ddp_comm *comm);

// The first failure of a call, or of the wait for it.
inline ddp_status settled(ddp_comm *comm, ddp_status of_call) {
    return of_call == DDP_OK ? ddp_comm_synchronize(comm) : of_call;
}

#endif
