// What the GoogleTest cases of the driver's layer, the passes and the scaler have in common.
#pragma once

#include <cstdlib>
#include <cstring>

#include "core/harness.h"
#include "cuda_double.h"
#include "gpu/device_memory.h"

// ctest gives each case a process of its own, in which nothing has been loaded yet.
class WithDouble : public testing::Test {
  protected:
    WithDouble() { setenv("LIBDDP_CUDA_LIBRARY", cuda_double_path(), 1); }
};

// scripts/gpu-check runs the suites named AnyDriver* with the real one.
class WithAnyDriver : public testing::Test {
  protected:
    WithAnyDriver() {
        if (!getenv("DDP_TEST_NEEDS_GPU")) setenv("LIBDDP_CUDA_LIBRARY", cuda_double_path(), 1);
    }
};

inline ddp_call_options options_for(const Device &device, gpu_stream stream) {
    auto options = sized<ddp_call_options>();
    options.device_type = DDP_DEVICE_CUDA;
    options.device_index = gpu_index(device);
    options.stream = stream;
    return options;
}

inline ddp_call_options options_for(const Device &device) {
    return options_for(device, device.stream);
}

template <typename T>
ddp_tensor device_tensor(const OnDevice<T> &values, ddp_dtype dtype = DDP_FLOAT32,
                         const char *name = nullptr) {
    return {sizeof(ddp_tensor), name, values.size(), dtype, DDP_DEVICE_CUDA, values.data()};
}

inline bool operator==(const cuda_double_census &one, const cuda_double_census &other) {
    return one.allocations == other.allocations && one.events == other.events &&
           one.pinned_allocations == other.pinned_allocations && one.streams == other.streams &&
           one.retained_contexts == other.retained_contexts;
}
