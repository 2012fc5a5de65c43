// A device and its memory for tests, through gpu.h, so with the real driver or with its double.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/rules.h"

extern "C" {
#include "base/status.h"
#include "kernels/cuda/passes.h"
}

inline void must(ddp_status status) {
    if (status != DDP_OK) throw std::runtime_error(status_message());
}

// Entered for its lifetime, with a stream of its own.
struct Device {
    gpu *handle = nullptr;
    gpu_stream stream = nullptr;

    explicit Device(int index = 0) {
        must(gpu_open(index, "test", &handle));
        must(gpu_enter(handle));
        must(gpu_stream_create(handle, &stream));
    }
    ~Device() {
        gpu_stream_destroy(handle, stream);
        gpu_leave(handle);
    }
    Device(const Device &) = delete;
    Device &operator=(const Device &) = delete;
    operator gpu *() const { return handle; }
};

// Both reading and writing wait for the device's stream.
template <typename T> class OnDevice {
  public:
    OnDevice(const Device &device, const std::vector<T> &values)
        : device_(device), count_(values.size()) {
        must(gpu_allocate(device, count_ * sizeof(T), &data_));
        write(values);
    }
    ~OnDevice() { gpu_free(device_, data_); }
    OnDevice(const OnDevice &) = delete;
    OnDevice &operator=(const OnDevice &) = delete;

    T *data() const { return static_cast<T *>(data_); }
    size_t size() const { return count_; }

    void write(const std::vector<T> &values) const { copy(data_, values.data()); }

    std::vector<T> read() const {
        std::vector<T> values(count_);
        copy(values.data(), data_);
        return values;
    }

  private:
    void copy(void *to, const void *from) const {
        must(gpu_copy(device_, to, from, count_ * sizeof(T), device_.stream));
        must(gpu_stream_synchronize(device_, device_.stream));
    }

    const Device &device_;
    size_t count_;
    void *data_ = nullptr;
};
