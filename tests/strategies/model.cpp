#include "strategies/model.h"

#include "core/oracle.h"

namespace {

constexpr uint64_t first_values_seed = 77777;

double seeded_value(ddp_dtype dtype, uint64_t seed, int rank, size_t index) {
    return oracle::to_double(oracle::input_bits(dtype, seed, rank, index), dtype);
}

ddp_optimizer_state view_of(SavedState &saved) {
    auto state = sized<ddp_optimizer_state>();
    state.updates = saved.updates;
    state.master = saved.master.data();
    state.first_moment = saved.first.data();
    state.second_moment = saved.second.data();
    return state;
}

} // namespace

bool SavedState::operator==(const SavedState &other) const {
    return std::tie(updates, master, first, second) ==
           std::tie(other.updates, other.master, other.first, other.second);
}

ddp_buckets_options with_strategy(ddp_strategy strategy, size_t bucket_bytes) {
    ddp_buckets_options options = Set::with_bucket_bytes(bucket_bytes);
    options.strategy = strategy;
    return options;
}

Model::Model(ddp_comm *comm, const std::vector<Shape> &shapes, const ddp_buckets_options &options)
    : reference(shapes.size()), comm_(comm), shapes_(shapes), gradients_(shapes.size()) {
    REQUIRE_OK(ddp_buckets_create(comm, &options, &set_));
    for (size_t t = 0; t < shapes.size(); t++)
        REQUIRE_OK(Set::declare(set_, "t" + std::to_string(t), shapes[t].count, shapes[t].dtype));
    REQUIRE_OK(ddp_buckets_commit(set_));
    for (size_t t = 0; t < shapes.size(); t++) {
        const auto [count, dtype] = shapes[t];
        oracle::fill(parameter(t).data, count, dtype, first_values_seed + t, 0);
        for (size_t i = 0; i < count; i++)
            reference[t].values.push_back(seeded_value(dtype, first_values_seed + t, 0, i));
    }
}

void Model::backward(const StepPlan &plan, const std::function<void(int, void *)> &tamper) {
    const int rank = ddp_comm_rank(comm_), size = ddp_comm_size(comm_);
    double total = 0;
    for (int of = 0; of < size; of++) total += plan.weight(of);
    REQUIRE_OK(ddp_buckets_begin(set_, plan.weight(rank), plan.weight(rank), plan.loss_scale));
    for (int t = static_cast<int>(shapes_.size()) - 1; t >= 0; t--) {
        const auto [count, dtype] = shapes_[t];
        const uint64_t seed = plan.seed * 100 + t;
        gradients_[t].clear();
        for (int of = 0; of < size; of++) {
            if (!plan.uses(t, of) || plan.weight(of) == 0) continue;
            gradients_[t].resize(count);
            const double share = plan.weight(of) / total / plan.loss_scale;
            for (size_t i = 0; i < count; i++)
                gradients_[t][i] += share * seeded_value(dtype, seed, of, i);
        }
        if (!plan.uses(t, rank)) continue;
        oracle::fill(Set::region(set_, t).data, count, dtype, seed, rank);
        if (tamper) tamper(t, Set::region(set_, t).data);
        REQUIRE_OK(ddp_buckets_ready(set_, t));
    }
}

void Model::step(const StepPlan &plan) {
    backward(plan);
    REQUIRE_OK(ddp_buckets_finish(set_, nullptr));
}

double Model::reference_sum_of_squares() const {
    double squares = 0;
    for (const auto &gradient : gradients_)
        for (double value : gradient) squares += value * value;
    return squares;
}

void Model::clip(ddp_clip kind, double limit) {
    REQUIRE_OK(ddp_buckets_clip(set_, kind, limit, nullptr));
    const double factor = std::min(1.0, limit / (std::sqrt(reference_sum_of_squares()) + 1e-6));
    for (auto &gradient : gradients_) {
        for (double &value : gradient)
            value = kind == DDP_CLIP_VALUE ? std::clamp(value, -limit, limit) : value * factor;
    }
}

void Model::update_reference(const std::vector<ddp_optimizer> &groups,
                             const std::vector<int32_t> &group_of) {
    for (size_t t = 0; t < shapes_.size(); t++) {
        const int group = group_of.empty() ? 0 : group_of[t];
        if (group >= 0 && !gradients_[t].empty()) reference[t].update(groups[group], gradients_[t]);
    }
}

void Model::update(const std::vector<ddp_optimizer> &groups, const std::vector<int32_t> &group_of,
                   bool is_async) {
    ddp_work *work = nullptr;
    REQUIRE_OK(ddp_buckets_update(set_, groups.data(), groups.size(),
                                  group_of.empty() ? nullptr : group_of.data(),
                                  is_async ? &work : nullptr));
    update_reference(groups, group_of);
    if (is_async) REQUIRE_OK(wait_and_release(work));
}

ddp_region Model::parameter(int tensor) const {
    auto region = sized<ddp_region>();
    REQUIRE_OK(ddp_buckets_parameter(set_, tensor, &region));
    return region;
}

ddp_shard Model::shard(int tensor) const {
    auto found = sized<ddp_shard>();
    REQUIRE_OK(ddp_buckets_shard(set_, tensor, &found));
    return found;
}

Bytes Model::parameter_bits() const {
    Bytes all;
    for (size_t t = 0; t < shapes_.size(); t++) {
        const ddp_region region = parameter(t);
        const auto *start = static_cast<const unsigned char *>(region.data);
        all.insert(all.end(), start, start + region.count * ddp_dtype_size(region.dtype));
    }
    return all;
}

SavedState Model::gather(int tensor) const {
    const std::vector<double> room(shapes_[tensor].count);
    SavedState saved{0, room, room, room};
    ddp_optimizer_state state = view_of(saved);
    REQUIRE_OK(ddp_buckets_gather_state(set_, tensor, &state));
    saved.updates = state.updates;
    return saved;
}

void Model::load(int tensor, SavedState state) {
    const ddp_optimizer_state view = view_of(state);
    REQUIRE_OK(ddp_buckets_load_state(set_, tensor, &view));
}

void Model::expect_like_one_process(double tolerance) const {
    const Bytes bits = parameter_bits();
    expect_same_on_all_ranks(comm_, bits.data(), bits.size());
    for (size_t t = 0; t < shapes_.size(); t++) {
        const auto [count, dtype] = shapes_[t];
        const ddp_dtype wide = dtype == DDP_FLOAT64 ? DDP_FLOAT64 : DDP_FLOAT32;
        const SavedState state = gather(t);
        if (count > 0) EXPECT_EQ(state.updates, reference[t].updates) << "tensor " << t;
        const double rounding = std::ldexp(1, -oracle::format_of(dtype).fraction_bits - 1);
        for (size_t i = 0; i < count; i++) {
            const double master =
                oracle::to_double(oracle::bits_at(state.master.data(), i, wide), wide);
            const double value =
                oracle::to_double(oracle::bits_at(parameter(t).data, i, dtype), dtype);
            ASSERT_NEAR(master, reference[t].values[i], tolerance) << "tensor " << t << " at " << i;
            ASSERT_NEAR(value, master, rounding * std::abs(master) + 1e-7) << t << " at " << i;
        }
    }
}
