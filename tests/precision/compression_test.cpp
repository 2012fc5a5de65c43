// Float32 buckets that travel between hosts in 16 bits.
#include <cstring>

#include "precision/support.h"

namespace {

constexpr size_t length = 200003; // several pieces, and a ragged last one

ddp_buckets_options compressed(ddp_dtype wire, bool has_feedback) {
    auto options = sized<ddp_buckets_options>();
    options.compression = wire;
    options.error_feedback = has_feedback;
    return options;
}

float gradient_at(int rank, size_t i) {
    return 1 + 0.37F * rank + static_cast<float>(i % 997) / 499;
}

void produce(const Set &set, int rank, double factor, size_t count = length) {
    float *gradient = set.data(0);
    for (size_t i = 0; i < count; i++) gradient[i] = gradient_at(rank, i) * factor;
    REQUIRE_OK(ddp_buckets_ready(set, 0));
}

ddp_region residual_of(const Set &set) {
    auto region = sized<ddp_region>();
    REQUIRE_OK(ddp_buckets_residual(set, 0, &region));
    return region;
}

Bytes copy_of(const ddp_region &region) {
    const auto *start = static_cast<const unsigned char *>(region.data);
    return {start, start + region.count * ddp_dtype_size(region.dtype)};
}

class Compression : public LayoutTest {};
INSTANTIATE_LAYOUTS(Compression, "ab", "abcd_relays", "aabbc");

TEST_P(Compression, HalfTheBytesGiveTheWeightedMeanWithinTwoRoundings) {
    run([](OwnedComm &comm, int rank) {
        // Unscaled, these gradients would be zero in float16. Rank 0 sits out among three or more.
        const double tiny = 0x1p-30, scale = 0x1p30;
        const auto weight = [](int of) { return size() > 2 ? of : of + 1; };
        int64_t plain_bytes = 0;
        for (ddp_dtype wire : {0, +DDP_BFLOAT16, +DDP_FLOAT16}) {
            const Set set(comm, {length}, compressed(wire, false));
            const uint64_t before = counters_of(comm).network_bytes_sent;
            REQUIRE_OK(ddp_buckets_begin(set, weight(rank), weight(rank), scale));
            produce(set, rank, weight(rank) ? tiny * scale : NAN);
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            int64_t bytes = 0;
            for (int64_t each : gather_values(comm, counters_of(comm).network_bytes_sent - before))
                bytes += each;
            if (wire == 0) {
                plain_bytes = bytes;
                continue;
            }
            EXPECT_LT(bytes, 0.53 * plain_bytes);
            const float *result = set.data(0);
            double squares = 0, worst = 0;
            for (size_t i = 0; i < length; i++) {
                double total = 0, weights = 0;
                for (int of = 0; of < size(); of++) {
                    total += weight(of) * double{gradient_at(of, i)};
                    weights += weight(of);
                }
                worst = std::max(worst, std::fabs(result[i] / (tiny * total / weights) - 1));
                squares += double{result[i]} * result[i];
            }
            EXPECT_LT(worst, wire == DDP_FLOAT16 ? 0x1p-10 : 0x1p-7);
            EXPECT_NEAR(statistics_of(set).sum_of_squares / squares, 1, 1e-11);
            expect_same_on_all_ranks(comm, result, length * sizeof(float));
        }
    });
}

TEST_P(Compression, WithErrorFeedbackTheErrorsOfManyStepsDoNotAddUp) {
    run([](OwnedComm &comm, int rank) {
        constexpr size_t count = 30000;
        constexpr int steps = 32;
        for (ddp_dtype wire : {DDP_BFLOAT16, DDP_FLOAT16}) {
            double worst[2] = {0, 0};
            for (bool has_feedback : {false, true}) {
                const Set set(comm, {count}, compressed(wire, has_feedback));
                std::vector<double> sums(count);
                const float *result = set.data(0);
                for (int step = 0; step < steps; step++) {
                    const double scale = 1 << step % 5;
                    REQUIRE_OK(ddp_buckets_begin(set, 1, 1, scale));
                    produce(set, rank, scale, count);
                    REQUIRE_OK(ddp_buckets_finish(set, nullptr));
                    for (size_t i = 0; i < count; i++) sums[i] += result[i];
                }
                for (size_t i = 0; i < count; i++) {
                    const double mean = (gradient_at(0, i) + gradient_at(size() - 1, i)) / 2;
                    worst[has_feedback] =
                        std::max(worst[has_feedback], std::fabs(sums[i] - steps * mean));
                }
            }
            EXPECT_LT(worst[true], worst[false] / 10);
        }
    });
}

TEST_P(Compression, TheResidualIgnoresSkippedStepsAndCanBeRestored) {
    run([](OwnedComm &comm, int rank) {
        const auto step = [&](const Set &set, double weight, double factor, bool cancels = false) {
            REQUIRE_OK(ddp_buckets_begin(set, weight, weight, 1));
            produce(set, rank, factor);
            EXPECT_EQ(ddp_buckets_residual(set, 0, nullptr), DDP_ERROR_STATE);
            return cancels ? ddp_buckets_cancel(set, nullptr) : ddp_buckets_finish(set, nullptr);
        };
        const Set set(comm, {length}, compressed(DDP_FLOAT16, true));
        REQUIRE_OK(step(set, 1, 1));
        const Bytes saved = copy_of(residual_of(set));
        EXPECT_EQ(saved.size(), 2 * length);
        EXPECT_TRUE(saved != Bytes(saved.size()));

        REQUIRE_OK(step(set, 1, rank == 1 ? 1e6 : 1)); // too large for the wire alone
        EXPECT_EQ(statistics_of(set).not_finite, 1);
        EXPECT_TRUE(copy_of(residual_of(set)) == saved);
        EXPECT_EQ(step(set, 1, 3, rank == 1), rank == 1 ? DDP_OK : DDP_CANCELLED);
        REQUIRE_OK(step(set, 0, 3));
        EXPECT_TRUE(set.holds(0, 0));
        EXPECT_TRUE(copy_of(residual_of(set)) == saved);

        const Set resumed(comm, {length}, compressed(DDP_FLOAT16, true));
        const Set fresh(comm, {length}, compressed(DDP_FLOAT16, true));
        std::memcpy(residual_of(resumed).data, saved.data(), saved.size());
        for (const Set *each : {&set, &resumed, &fresh}) REQUIRE_OK(step(*each, 1, 0.7));
        EXPECT_TRUE(copy_of(Set::region(resumed, 0)) == copy_of(Set::region(set, 0)));
        EXPECT_TRUE(copy_of(Set::region(fresh, 0)) != copy_of(Set::region(set, 0)));
    });
}

TEST(CompressionOptions, OneHostStaysExactAndRanksMustAgree) {
    run_ranks(2, [](Comm &comm, int rank) {
        const Set set(comm, {5}, compressed(DDP_BFLOAT16, true));
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        set.produce(0, 1.0001F);
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        EXPECT_TRUE(set.holds(0, 1.0001F));
        EXPECT_EQ(residual_of(set).count, 0U);

        ddp_buckets *other = nullptr;
        auto options = compressed(DDP_INT8, false);
        EXPECT_TRUE(fails_with(ddp_buckets_create(comm, &options, &other), DDP_ERROR_ARGUMENT,
                               {"compression must"}));
        options = compressed(0, true);
        EXPECT_TRUE(fails_with(ddp_buckets_create(comm, &options, &other), DDP_ERROR_ARGUMENT,
                               {"error_feedback"}));
        options = compressed(rank ? DDP_FLOAT16 : 0, false);
        REQUIRE_OK(ddp_buckets_create(comm, &options, &other));
        EXPECT_TRUE(
            fails_with(ddp_buckets_commit(other), DDP_ERROR_MISMATCH,
                       {"compressed to float16 without error feedback on rank 1", "plain"}));
        REQUIRE_OK(ddp_buckets_destroy(other));
    });
}

} // namespace
