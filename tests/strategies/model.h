// A set that holds parameters, with seeded gradients, beside one process that trains the same.
#ifndef DDP_TESTS_STRATEGIES_MODEL_H
#define DDP_TESTS_STRATEGIES_MODEL_H

#include "core/layouts.h"
#include "strategies/reference_optimizer.h"

struct Shape {
    size_t count;
    ddp_dtype dtype = DDP_FLOAT32;
};

ddp_buckets_options with_strategy(ddp_strategy strategy, size_t bucket_bytes = 1024);

struct StepPlan {
    uint64_t seed = 0;
    double loss_scale = 1;
    std::function<double(int rank)> weight = [](int) { return 1; };
    std::function<bool(int tensor, int rank)> uses = [](int, int) { return true; };
};

// A tensor's whole state. Float32 arrays fill the first half of each vector.
struct SavedState {
    int64_t updates = 0;
    std::vector<double> master, first, second;
    bool operator==(const SavedState &other) const;
};

class Model {
  public:
    Model(ddp_comm *comm, const std::vector<Shape> &shapes, const ddp_buckets_options &options);
    ~Model() { ddp_buckets_destroy(set_); }
    Model(const Model &) = delete;
    Model &operator=(const Model &) = delete;
    operator ddp_buckets *() const { return set_; }

    // Up to the last gradient; `tamper` may change each before it is ready.
    void backward(const StepPlan &plan,
                  const std::function<void(int tensor, void *gradient)> &tamper = {});
    void step(const StepPlan &plan = {});

    // On the set and in the one process.
    void clip(ddp_clip kind, double limit);
    void update(const std::vector<ddp_optimizer> &groups, const std::vector<int32_t> &group_of = {},
                bool is_async = false);
    void update_reference(const std::vector<ddp_optimizer> &groups,
                          const std::vector<int32_t> &group_of = {});
    double reference_sum_of_squares() const;

    ddp_region parameter(int tensor) const;
    ddp_shard shard(int tensor) const;
    Bytes parameter_bits() const;
    SavedState gather(int tensor) const;
    void load(int tensor, SavedState state);

    // Collective: the same bits on all ranks, and each master near the one process's parameter.
    void expect_like_one_process(double tolerance) const;

    std::vector<ReferenceTensor> reference;

  private:
    ddp_comm *comm_;
    ddp_buckets *set_ = nullptr;
    std::vector<Shape> shapes_;
    std::vector<std::vector<double>> gradients_; // empty for a tensor that no rank used
};

#endif
