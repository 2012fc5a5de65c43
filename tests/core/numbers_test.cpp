// What the header promises about bits, rounding and overflow, on one host and across hosts.
#include <sys/mman.h>

#include "core/oracle.h"
#include "core/trial.h"

namespace {

// Reduces with each of the reducing collectives, in a small and a large call. Element i of every
// block is input(rank, i % period), and the result is judged by is_right(bits, i % period).
void expect_reduction(ddp_comm *comm, ddp_dtype dtype, ddp_op op, size_t period,
                      const std::function<uint64_t(int rank, size_t i)> &input,
                      const std::function<bool(uint64_t bits, size_t i)> &is_right) {
    const int rank = ddp_comm_rank(comm);
    const int size = ddp_comm_size(comm);
    const size_t element = ddp_dtype_size(dtype);
    Bytes one_period(period * element);
    for (size_t i = 0; i < period; i++) {
        const uint64_t bits = input(rank, i);
        std::memcpy(&one_period[i * element], &bits, element);
    }
    for (const size_t count : {period, 20000 / period * period}) {
        Bytes in(size * count * element);
        for (size_t at = 0; at < in.size(); at += period * element) {
            std::memcpy(&in[at], one_period.data(), period * element);
        }
        for (const Kind kind : {ALLREDUCE, REDUCE, REDUCE_SCATTER}) {
            Bytes out(count * element);
            const auto reduce = kind == ALLREDUCE ? ddp_allreduce : ddp_reduce_scatter;
            REQUIRE_OK(kind == REDUCE ? ddp_reduce(comm, in.data(), out.data(), count, dtype, op,
                                                   size - 1, nullptr, nullptr)
                                      : reduce(comm, in.data(), out.data(), count, dtype, op,
                                               nullptr, nullptr));
            if (kind == REDUCE && rank != size - 1) continue;
            for (size_t i = 0; i < count; i += i < period ? 1 : 97) {
                const uint64_t bits = oracle::bits_at(out.data(), i, dtype);
                if (is_right(bits, i % period)) continue;
                ADD_FAILURE() << kind_name(kind) << " of " << count << " " << ddp_dtype_name(dtype)
                              << ", op " << op << ": element " << i << " has the bits " << bits;
                break;
            }
        }
    }
}

// For a normal value that the dtype can hold exactly.
uint64_t float_bits(double value, ddp_dtype dtype) {
    const auto [exponent_bits, fraction_bits] = oracle::format_of(dtype);
    int exponent = 0;
    const double fraction = 2 * std::frexp(std::abs(value), &exponent) - 1;
    const uint64_t biased = exponent + (1 << (exponent_bits - 1)) - 2;
    return (uint64_t{value < 0} << exponent_bits | biased) << fraction_bits |
           static_cast<uint64_t>(std::ldexp(fraction, fraction_bits));
}

void check_integer_averages(ddp_comm *comm) {
    const int size = ddp_comm_size(comm);
    for (const ddp_dtype dtype : {DDP_INT8, DDP_UINT8, DDP_INT32, DDP_INT64}) {
        const uint64_t top = uint64_t{1} << (8 * ddp_dtype_size(dtype) - 1);
        // Each column has one value on rank 0 and another elsewhere. A host's own average would
        // lose its remainder, and its sum would not fit.
        const uint64_t columns[][2] = {{top - 1, top - 1}, {top, top},     {top - 2, top - 1},
                                       {top + 1, top},     {top, top - 1}, {~0ULL, ~0ULL},
                                       {~0ULL, 0},         {0, 1},         {1, 1}};
        const auto input = [&](int rank, size_t i) { return columns[i][rank > 0]; };
        expect_reduction(comm, dtype, DDP_AVG, 9, input, [&](uint64_t bits, size_t i) {
            const __int128 total = oracle::to_integer(columns[i][0], dtype) +
                                   (size - 1) * oracle::to_integer(columns[i][1], dtype);
            return oracle::to_integer(bits, dtype) == total / size;
        });
    }
}

void check_largest_float16_averages(ddp_comm *comm) {
    const double values[] = {65504, -65504, 65472, 60000};
    const auto input = [&](int, size_t i) { return float_bits(values[i], DDP_FLOAT16); };
    expect_reduction(comm, DDP_FLOAT16, DDP_AVG, 4, input, [&](uint64_t bits, size_t i) {
        const double got = oracle::to_double(bits, DDP_FLOAT16);
        return std::abs(got) <= 65504 && std::abs(got - values[i]) <= 32;
    });
}

void check_nan_wins(ddp_comm *comm) {
    for (ddp_dtype dtype = DDP_FLOAT32; dtype <= DDP_BFLOAT16; dtype++) {
        const uint64_t nan = ~uint64_t{0} >> (65 - 8 * ddp_dtype_size(dtype));
        const uint64_t infinity = nan ^ ((1ULL << oracle::format_of(dtype).fraction_bits) - 1);
        const auto input = [&](int rank, size_t i) {
            return static_cast<size_t>(rank) == i ? nan : float_bits(rank + 1, dtype);
        };
        for (const ddp_op op : {DDP_MIN, DDP_MAX}) {
            expect_reduction(comm, dtype, op, ddp_comm_size(comm), input,
                             [&](uint64_t bits, size_t) { return (bits & nan) > infinity; });
        }
    }
}

class Numbers : public LayoutTest {};
INSTANTIATE_LAYOUTS(Numbers, "aaa", "abc_latency", "abc_bandwidth", "aabbc_latency",
                    "aabbc_bandwidth", "aaabbb", "aaabbbc", "abbcde_relays");

TEST_P(Numbers, AveragesAreExactAndDoNotOverflowAndNaNWins) {
    run([](OwnedComm &comm, int) {
        check_integer_averages(comm);
        check_largest_float16_averages(comm);
        check_nan_wins(comm);
    });
}

class Rounding : public LayoutTest {};
INSTANTIATE_LAYOUTS(Rounding, "aaaaa", "abcde_latency", "abcde_bandwidth");

// One rank has the value beyond which the dtype skips odd numbers, and the others have 1. A ring or
// a tree that stores its partial sums loses some of those.
TEST_P(Rounding, SixteenBitSumsAreNotRoundedAtEachHop) {
    run([](OwnedComm &comm, int) {
        for (const ddp_dtype dtype : {DDP_FLOAT16, DDP_BFLOAT16}) {
            const double large = 2 << oracle::format_of(dtype).fraction_bits;
            const auto input = [&](int rank, size_t i) {
                return float_bits(static_cast<size_t>(rank) == i ? large : 1, dtype);
            };
            expect_reduction(comm, dtype, DDP_SUM, size(), input, [&](uint64_t bits, size_t) {
                return oracle::to_double(bits, dtype) == large + size() - 1;
            });
        }
    });
}

TEST(RankOrder, DecidesTheBitsOnOneHostAlsoAfterASplit) {
    run_layout("aaaa", [](OwnedComm &world, int world_rank) {
        const OwnedComm reversed = split(world, 0, -world_rank);
        const auto input = [](int rank, size_t i) {
            return oracle::input_bits(DDP_FLOAT32, 1, rank, i);
        };
        const auto is_right = [&](uint64_t bits, size_t i) {
            float total = 0;
            for (int rank = 0; rank < 4; rank++) {
                total += static_cast<float>(oracle::to_double(input(rank, i), DDP_FLOAT32));
            }
            return oracle::to_double(bits, DDP_FLOAT32) == total;
        };
        expect_reduction(world, DDP_FLOAT32, DDP_SUM, 100, input, is_right);
        expect_reduction(reversed, DDP_FLOAT32, DDP_SUM, 100, input, is_right);
    });
}

class SameBits : public LayoutTest {};
INSTANTIATE_LAYOUTS(SameBits, "aaa", "abcde_latency", "abc_bandwidth", "aabbc", "abcab_bandwidth");

TEST_P(SameBits, OnAllRanksAndInASecondRunWithOtherBuffersAndTiming) {
    std::vector<Plan> plans;
    for (const size_t count : {13, 3001, 300007}) {
        for (ddp_dtype dtype = DDP_FLOAT32; dtype <= DDP_BFLOAT16; dtype++) {
            for (const Kind kind : {ALLREDUCE, REDUCE, REDUCE_SCATTER, REDUCE_SCATTERV}) {
                const size_t seed = plans.size();
                const size_t block = kind <= REDUCE ? count : count / 4;
                plans.push_back({kind, block, dtype, static_cast<ddp_op>(1 + seed % 3), 1, seed});
            }
        }
    }
    const size_t bytes = plans.size() * size() * sizeof(uint64_t);
    auto *digests = static_cast<uint64_t *>(
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    for (const int variation : {0, 1}) {
        run([&](OwnedComm &comm, int rank) {
            for (size_t i = 0; i < plans.size(); i++) {
                Trial trial(comm, plans[i], variation);
                if (static_cast<size_t>(rank) == (i + variation) % size()) sleep_seconds(0.002);
                trial.run();
                const uint64_t digest = trial.digest_of_output();
                if (plans[i].kind == ALLREDUCE) {
                    expect_same_on_all_ranks(comm, &digest, sizeof digest);
                }
                uint64_t &first_run = digests[i * size() + rank];
                if (variation == 0) first_run = digest;
                EXPECT_EQ(digest, first_run) << "plan " << i;
            }
        });
    }
    munmap(digests, bytes);
}

} // namespace
