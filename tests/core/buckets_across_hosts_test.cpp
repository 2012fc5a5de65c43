// Gradient buckets when the ranks are on several hosts.
#include <atomic>

#include "core/oracle.h"
#include "core/trial.h"

namespace {

// Each floating-point dtype in tensors from none to many chunks. Some ranks keep some of them in
// their own memory, and each rank skips a few in each step.
class MixedModel {
  public:
    static constexpr int tensors = 21;
    static constexpr double loss_scale = 8;

    explicit MixedModel(ddp_comm *comm)
        : comm_(comm), rank_(ddp_comm_rank(comm)), size_(ddp_comm_size(comm)), own_(tensors) {
        const size_t counts[] = {1, 37, 0, 3001, 20011};
        const ddp_buckets_options options = Set::with_bucket_bytes(30000);
        REQUIRE_OK(ddp_buckets_create(comm, &options, &set_));
        for (int i = 0; i < tensors; i++) {
            const size_t count = i == 20 ? 700001 : counts[i % 5];
            if ((i + rank_) % 3 == 0) own_[i].resize(count);
            void *data = own_[i].empty() ? nullptr : own_[i].data();
            REQUIRE_OK(Set::declare(set_, "t", count, DDP_FLOAT32 + i % 4, data));
        }
        REQUIRE_OK(ddp_buckets_commit(set_));
    }
    ~MixedModel() { ddp_buckets_destroy(set_); }
    MixedModel(const MixedModel &) = delete;
    MixedModel &operator=(const MixedModel &) = delete;

    void run(int step) {
        REQUIRE_OK(ddp_buckets_begin(set_, weight(step, rank_), multiplier(rank_), loss_scale));
        for (int turn = 0; turn < tensors; turn++) {
            const int i = (turn * 8 + rank_ + step) % tensors;
            const ddp_region tensor = region(i);
            auto *data = static_cast<unsigned char *>(tensor.data);
            stream(step, i).fill(data, tensor.count, rank_);
            // All ones is a NaN in each dtype.
            if (weight(step, rank_) == 0) std::memset(data, 0xFF, bytes_of(tensor));
            if (uses(step, rank_, i)) REQUIRE_OK(ddp_buckets_ready(set_, i));
            if (turn == 5 + rank_) expect_usable(comm_);
        }
        REQUIRE_OK(ddp_buckets_finish(set_, nullptr));
    }

    void check(int step) {
        squares_ = largest_ = 0;
        std::vector<int> unused;
        for (int i = 0; i < tensors; i++) {
            int users = 0;
            for (int rank = 0; rank < size_; rank++) users += counts(step, rank, i);
            if (users == 0) unused.push_back(i);
            check_tensor(step, i);
            expect_same_on_all_ranks(comm_, region(i).data, bytes_of(region(i)));
        }
        const ddp_step_result result = Set::result(set_);
        EXPECT_EQ(result.total_weight, total_weight(step));
        EXPECT_NEAR(result.sum_of_squares, squares_, 1e-10 * squares_);
        EXPECT_EQ(result.max_abs, largest_);
        EXPECT_EQ(result.not_finite, 0);
        EXPECT_EQ(std::vector<int>(result.unused, result.unused + result.unused_count), unused);
        expect_same_on_all_ranks(comm_, &result.sum_of_squares, sizeof(double));
    }

  private:
    // In step 2 the whole first host has no weight.
    double weight(int step, int rank) const {
        if (step == 2) return ddp_comm_host(comm_, rank) == 0 ? 0 : 3 + rank;
        return (step + rank) % 3;
    }
    double total_weight(int step) const {
        double total = 0;
        for (int rank = 0; rank < size_; rank++) total += weight(step, rank);
        return total;
    }
    static double multiplier(int rank) { return 0.75 + rank; }
    static bool uses(int step, int rank, int i) {
        return i != step && (i == 20 || oracle::random_bits(step, rank, i) % 4);
    }
    bool counts(int step, int rank, int i) const {
        return weight(step, rank) > 0 && uses(step, rank, i);
    }
    static Stream stream(int step, int i) {
        return {DDP_FLOAT32 + i % 4, DDP_SUM, static_cast<uint64_t>(step * tensors + i)};
    }
    static size_t bytes_of(const ddp_region &tensor) {
        return tensor.count * ddp_dtype_size(tensor.dtype);
    }
    ddp_region region(int i) {
        ddp_region found = Set::region(set_, i);
        if (!own_[i].empty()) found.data = own_[i].data();
        return found;
    }

    void check_tensor(int step, int i) {
        const ddp_region tensor = region(i);
        const ddp_dtype dtype = tensor.dtype;
        const double precision = dtype == DDP_FLOAT64 ? 0x1p-48
                                 : dtype == DDP_FLOAT32
                                     ? 0x1p-20
                                     : std::ldexp(1.01, -oracle::format_of(dtype).fraction_bits);
        double exact[Stream::period] = {};
        double allowed[Stream::period] = {};
        for (int rank = 0; rank < size_; rank++) {
            for (size_t at = 0; at < Stream::period && counts(step, rank, i); at++) {
                const uint64_t bits = oracle::input_bits(dtype, stream(step, i).seed, rank, at);
                const double term = multiplier(rank) * oracle::to_double(bits, dtype) /
                                    total_weight(step) / loss_scale;
                exact[at] += term;
                allowed[at] += precision * std::abs(term);
            }
        }
        for (size_t at = 0; at < tensor.count; at++) {
            const double got = oracle::to_double(oracle::bits_at(tensor.data, at, dtype), dtype) /
                               (dtype == DDP_FLOAT16 ? loss_scale : 1);
            if (!(std::abs(got - exact[at % Stream::period]) <= allowed[at % Stream::period])) {
                FAIL() << "step " << step << ", tensor " << i << ", element " << at << " is " << got
                       << ", not " << exact[at % Stream::period];
            }
            squares_ += got * got;
            largest_ = std::max(largest_, std::abs(got));
        }
    }

    ddp_comm *comm_;
    int rank_;
    int size_;
    ddp_buckets *set_ = nullptr;
    std::vector<std::vector<double>> own_;
    double squares_ = 0;
    double largest_ = 0;
};

void run_uniform_step(const Set &set, int tensors, float value) {
    REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
    for (int i = 0; i < tensors; i++) set.produce(i, value);
    REQUIRE_OK(ddp_buckets_finish(set, nullptr));
}

class BucketNumbers : public LayoutTest {};
INSTANTIATE_LAYOUTS(BucketNumbers, "ab", "abc_latency", "abc_bandwidth", "aabb", "aabbc_latency",
                    "abbab_bandwidth", "abcdd_relays");

TEST_P(BucketNumbers, WeightedMeansAndStatisticsMatchTheOracle) {
    run([](OwnedComm &comm, int) {
        MixedModel model(comm);
        for (int step = 1; step <= 3; step++) {
            model.run(step);
            model.check(step);
        }
    });
}

TEST_P(BucketNumbers, Float16GradientsNearTheLargestValueDoNotOverflow) {
    run([](OwnedComm &comm, int) {
        ddp_buckets *set = nullptr;
        const ddp_buckets_options options = Set::with_bucket_bytes(4096);
        REQUIRE_OK(ddp_buckets_create(comm, &options, &set));
        for (const size_t count : {3, 100000})
            REQUIRE_OK(Set::declare(set, "t", count, DDP_FLOAT16));
        REQUIRE_OK(ddp_buckets_commit(set));
        REQUIRE_OK(ddp_buckets_begin(set, 1000, 1000, 1024));
        for (const int i : {0, 1}) {
            const ddp_region tensor = Set::region(set, i);
            std::fill_n(static_cast<uint16_t *>(tensor.data), tensor.count, 0x7BFE); // 65472
            REQUIRE_OK(ddp_buckets_ready(set, i));
        }
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        EXPECT_NEAR(Set::result(set).max_abs * 1024, 65472, 32);
        ddp_buckets_destroy(set);
    });
}

class BucketSteps : public LayoutTest {};
INSTANTIATE_LAYOUTS(BucketSteps, "ab", "aabbc");

TEST_P(BucketSteps, OneInfinityOnAnyRankIsReportedToAll) {
    run([](OwnedComm &comm, int rank) {
        const size_t counts[] = {5, 200000};
        const Set set(comm, {counts[0], counts[1]});
        for (int culprit = 0; culprit <= size(); culprit++) {
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            for (const int i : {0, 1}) {
                std::fill_n(set.data(i), counts[i], 1);
                if (rank == culprit && i != rank % 2)
                    set.data(i)[counts[i] / (rank + 2)] = INFINITY;
                REQUIRE_OK(ddp_buckets_ready(set, i));
            }
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            EXPECT_EQ(Set::result(set).not_finite, culprit < size());
            EXPECT_EQ(std::isinf(Set::result(set).max_abs), culprit < size());
        }
    });
}

TEST_P(BucketSteps, AnyRankMayCancelAndTheNextStepIsRight) {
    run([](OwnedComm &comm, int rank) {
        const Set set(comm, {5, 200000, 3000});
        for (int canceller = 0; canceller < size(); canceller++) {
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            for (int i = 0; i < (rank == canceller ? rank % 4 : 3); i++) set.produce(2 - i, 9);
            if (rank == canceller) {
                REQUIRE_OK(ddp_buckets_cancel(set, nullptr));
            } else {
                EXPECT_TRUE(fails_with(ddp_buckets_finish(set, nullptr), DDP_CANCELLED,
                                       {"Rank " + std::to_string(canceller)}));
            }
            run_uniform_step(set, 3, static_cast<float>(size() * rank));
            const int mean = size() * (size() - 1) / 2;
            for (const int i : {0, 1, 2}) EXPECT_TRUE(set.holds(i, static_cast<float>(mean)));
        }
    });
}

TEST_P(BucketSteps, BucketsAreReducedInTheBackgroundBeforeFinish) {
    run([](OwnedComm &comm, int) {
        std::atomic<int> reduced{0};
        ddp_buckets_options options = Set::with_bucket_bytes(4096);
        options.on_bucket = [](void *user, int32_t) { ++*static_cast<std::atomic<int> *>(user); };
        options.on_bucket_user = &reduced;
        const Set set(comm, {1024, 500000}, options);
        REQUIRE_OK(ddp_buckets_begin(set, 1, size(), 1));
        for (const int i : {1, 0}) {
            set.produce(i, 3);
            while (reduced < 2 - i) sleep_seconds(0.001);
            EXPECT_TRUE(set.holds(i, static_cast<float>(3 * size())));
        }
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
    });
}

TEST_P(BucketSteps, ModelsThatDifferBetweenHostsAreRefusedAtCommit) {
    run([](OwnedComm &comm, int rank) {
        ddp_buckets *set = nullptr;
        REQUIRE_OK(ddp_buckets_create(comm, nullptr, &set));
        REQUIRE_OK(Set::declare(set, "head", rank == size() - 1 ? 1001 : 1000, DDP_FLOAT32));
        EXPECT_TRUE(
            fails_with(ddp_buckets_commit(set), DDP_ERROR_MISMATCH, {"head", "1001", "1000"}));
        ddp_buckets_destroy(set);
    });
}

} // namespace
