// What the tests of mixed precision have in common.
#ifndef DDP_TESTS_PRECISION_SUPPORT_H
#define DDP_TESTS_PRECISION_SUPPORT_H

#include <cmath>

#include "core/layouts.h"

inline ddp_statistics statistics_of(ddp_buckets *set) {
    auto found = sized<ddp_statistics>();
    REQUIRE_OK(ddp_buckets_statistics(set, &found));
    return found;
}

template <typename T>
ddp_tensor tensor_of(std::vector<T> &values, ddp_dtype dtype = DDP_FLOAT32,
                     const char *name = nullptr) {
    auto tensor = sized<ddp_tensor>();
    tensor.name = name;
    tensor.count = values.size();
    tensor.dtype = dtype;
    tensor.data = values.data();
    return tensor;
}

// A scaler that is destroyed at the end of its scope.
class Scaler {
  public:
    explicit Scaler(double scale, const ddp_scaler_state &state = sized<ddp_scaler_state>()) {
        REQUIRE_OK(ddp_scaler_create(scale, &state, &scaler_));
    }
    ~Scaler() { ddp_scaler_destroy(scaler_); }
    Scaler(const Scaler &) = delete;
    Scaler &operator=(const Scaler &) = delete;
    operator ddp_scaler *() const { return scaler_; }
    double scale() const { return ddp_scaler_scale(scaler_); }

  private:
    ddp_scaler *scaler_ = nullptr;
};

#endif
