// Every kernel set against the oracle, and against each other.
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <numeric>

#include <gtest/gtest.h>

#include "kernels/harness.h"

namespace {

#if defined(__x86_64__)
// Flush to zero, denormals are zero, each other rounding, and every trap.
constexpr uint64_t foreign_modes[] = {0x9f80, 0x1fc0, 0x3f80, 0x5f80, 0x7f80, 0x0000};
uint64_t read_mode() { return __builtin_ia32_stmxcsr() & ~0x3fU; }
void write_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#else
// Flush to zero, each other rounding, and the alternative float16 format.
constexpr uint64_t foreign_modes[] = {1 << 24, 1 << 22, 2 << 22, 3 << 22, 1 << 26};
uint64_t read_mode() {
    uint64_t mode = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
void write_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

constexpr ddp_op all_ops[] = {DDP_SUM, DDP_AVG, DDP_PROD, DDP_MIN, DDP_MAX};
constexpr ddp_op bit_ops[] = {DDP_BIT_AND,     DDP_BIT_OR,     DDP_BIT_XOR,
                              DDP_LOGICAL_AND, DDP_LOGICAL_OR, DDP_LOGICAL_XOR};

void expect_same_stats(const reduce_stats &actual, const reduce_stats &expected) {
    EXPECT_EQ(actual.sum_of_squares, expected.sum_of_squares);
    EXPECT_EQ(actual.max_abs, expected.max_abs);
    EXPECT_EQ(actual.not_finite, expected.not_finite);
}

void expect_stats_describe(const reduce_stats &stats, const Format &format,
                           const Elements &result) {
    long double squares = 0;
    double max_abs = 0;
    bool not_finite = false;
    for (uint64_t element : result) {
        double value = format.decode(element);
        squares += static_cast<long double>(value) * value;
        max_abs = std::fmax(max_abs, std::fabs(value));
        not_finite = not_finite || !std::isfinite(value);
    }
    EXPECT_EQ(stats.not_finite, not_finite);
    if (not_finite) return;
    EXPECT_EQ(stats.max_abs, max_abs);
    auto sum = static_cast<double>(squares);
    if (std::isinf(sum))
        EXPECT_EQ(stats.sum_of_squares, sum);
    else
        EXPECT_NEAR(stats.sum_of_squares, sum, sum * 1e-13);
}

// Each set must give the oracle's elements, and the scalar set's statistics to the last bit.
void check(const Problem &problem, Placement placement = {}) {
    SCOPED_TRACE(testing::Message()
                 << problem.format.name << ", op " << problem.op << ", "
                 << problem.sources[0].size() << " elements, " << problem.sources.size()
                 << " sources, " << placement.target_count << " targets");
    Elements expected = expected_result(problem);
    std::vector<reduce_stats> stats;
    for (const kernel_set *kernels : runnable_sets()) {
        SCOPED_TRACE(kernels_name(kernels));
        Outcome outcome = reduce(kernels, problem, placement);
        EXPECT_EQ(first_difference(outcome.result, expected), "");
        stats.push_back(outcome.stats);
        expect_same_stats(outcome.stats, stats[0]);
    }
    if (!problem.multipliers.empty()) expect_stats_describe(stats.at(0), problem.format, expected);
}

// Every op, and for floats a divisor and the fused pass too.
std::vector<Problem> random_problems(Random &random, const Format &format, size_t source_count,
                                     size_t count) {
    std::vector<Problem> problems;
    for (ddp_op op : all_ops)
        problems.push_back(random_problem(random, format, op, source_count, count));
    if (!format.is_float()) {
        for (ddp_op op : bit_ops)
            problems.push_back(random_problem(random, format, op, source_count, count));
        return problems;
    }
    problems.push_back(random_problem(random, format, DDP_AVG, source_count, count));
    problems.back().divisor = static_cast<double>(1 + random() % 100) / 10;
    Problem &fused =
        problems.emplace_back(random_problem(random, format, DDP_SUM, source_count, count));
    for (uint64_t multiplier : ordinary_values(random, float64, source_count))
        fused.multipliers.push_back(float64.decode(multiplier));
    return problems;
}

// Long enough to reach every loop of every set: groups, single vectors and the scalar rest.
constexpr size_t every_loop = 256 + 64 + 3;

// Sources that each repeat one value.
Problem uniform(const Format &format, ddp_op op, const Elements &values) {
    Problem problem{format, op, {}};
    for (uint64_t value : values) problem.sources.emplace_back(every_loop, value & format.mask());
    return problem;
}

Problem uniform_floats(const Format &format, ddp_op op, const std::vector<double> &values) {
    Elements patterns;
    for (double value : values) patterns.push_back(format.encode(value));
    return uniform(format, op, patterns);
}

void expect_everywhere(const Problem &problem, uint64_t expected) {
    for (const kernel_set *kernels : runnable_sets())
        EXPECT_EQ(first_difference(reduce(kernels, problem).result, Elements(every_loop, expected)),
                  "")
            << problem.format.name << ", op " << problem.op << ", " << kernels_name(kernels);
}

class Seeded : public testing::TestWithParam<Format> {
  protected:
    const Format format = GetParam();
    Random random{static_cast<uint64_t>(format.dtype)};

    void check_every_op(size_t source_count, size_t target_count, size_t count) {
        for (const Problem &problem : random_problems(random, format, source_count, count))
            if (!HasFailure()) check(problem, {target_count, random()});
    }
};

class EveryDtype : public Seeded {};
class FloatDtype : public Seeded {};
class ShortFloat : public Seeded {};

std::string format_name(const testing::TestParamInfo<Format> &info) { return info.param.name; }

INSTANTIATE_TEST_SUITE_P(Kernels, EveryDtype,
                         testing::Values(float32, float64, float16, bfloat16, int8, uint8, int32,
                                         int64),
                         format_name);
INSTANTIATE_TEST_SUITE_P(Kernels, FloatDtype, testing::Values(float32, float64, float16, bfloat16),
                         format_name);
INSTANTIATE_TEST_SUITE_P(Kernels, ShortFloat, testing::Values(float16, bfloat16), format_name);

// ---- Shapes

TEST_P(EveryDtype, EveryShortLength) {
    for (size_t count = 0; count <= 70; count++) check_every_op(2 + count % 2, 2, count);
}

TEST_P(EveryDtype, RandomShapes) {
    for (int round = 0; round < 30; round++) {
        size_t source_count = round % 3 == 0 ? 2 : 1 + random() % 10;
        size_t target_count = 1 + random() % (source_count + 1);
        check_every_op(source_count, target_count, random() % 600);
    }
}

TEST_P(EveryDtype, ManyBuffersOverSeveralBlocks) {
    size_t two_blocks = 16384 / (format.is_float() && format.bits == 16 ? 4 : format.bytes());
    check_every_op(9, 9, two_blocks + 83);
    check_every_op(17, 1, two_blocks / 2 + 17);
    check_every_op(2, 10, two_blocks / 2 + 65);
}

TEST_P(EveryDtype, TheMostBuffers) { check_every_op(1024, 1024, 67); }

TEST_P(EveryDtype, ReadsNothingOutsideTheBuffer) {
    auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    void *mapping = mmap(nullptr, 3 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ASSERT_NE(mapping, MAP_FAILED);
    char *start = static_cast<char *>(mapping) + page;
    ASSERT_EQ(mprotect(start, page, PROT_READ), 0);
    for (const kernel_set *kernels : runnable_sets()) {
        for (ddp_op op : all_ops) {
            for (size_t count = 1; count <= every_loop; count += 7) {
                const char *at_end = start + page - count * format.bytes();
                const void *sources[] = {start, at_end, at_end};
                std::vector<char> result(count * format.bytes(), 1);
                void *target = result.data();
                int source_count = 2 + static_cast<int>(count % 2);
                reduce_task task{format.dtype, op,      count, source_count, 1,
                                 sources,      &target, 0,     {},           {}};
                kernels_reduce(kernels, &task);
                ASSERT_EQ(result, std::vector<char>(result.size(), 0));
            }
        }
    }
    munmap(mapping, 3 * page);
}

// ---- Rules, with answers worked out by hand

TEST(Kernels, CombinesFromFirstToLast) {
    for (size_t ones : {2, 7, 40}) {
        std::vector<double> values(ones, 1);
        values.insert(values.begin(), 0x1p24); // absorbs each 1
        expect_everywhere(uniform_floats(float32, DDP_SUM, values), 0x4b800000);
    }
    expect_everywhere(uniform_floats(float32, DDP_SUM, {1, 1, 0x1p24}), 0x4b800001);
}

TEST(Kernels, ShortFloatsAccumulateInFloat32) {
    expect_everywhere(uniform_floats(float16, DDP_SUM, {2048, 1, 1}), 0x6801);
    expect_everywhere(uniform_floats(bfloat16, DDP_SUM, {256, 1, 1}), 0x4381);
    expect_everywhere(uniform_floats(float16, DDP_AVG, {65504, 65504}), 0x7bff);
}

TEST(Kernels, AverageIsATrueDivision) {
    // Multiplying by the rounded third would give ...56.
    expect_everywhere(uniform_floats(float32, DDP_AVG, {5, 0, 0}), 0x3fd55555);
}

TEST(Kernels, DivisorReplacesTheSourceCountOfFloatAveragesOnly) {
    for (const std::vector<double> &values : {std::vector<double>{12}, {5, 7}, {3, 4, 5}}) {
        Problem average = uniform_floats(float32, DDP_AVG, values);
        Problem sum = uniform_floats(float32, DDP_SUM, values);
        average.divisor = sum.divisor = 4;
        expect_everywhere(average, float32.encode(3));
        expect_everywhere(sum, float32.encode(12));
    }
    Problem integers = uniform(int32, DDP_AVG, {3, 4, 5});
    integers.divisor = 4;
    expect_everywhere(integers, 4);
}

TEST(Kernels, LogicalOpsSeeEveryBitAndGiveZeroOrOne) {
    for (const Format &format : {int8, uint8, int32, int64}) {
        for (ddp_op op : {DDP_LOGICAL_AND, DDP_LOGICAL_OR, DDP_LOGICAL_XOR}) {
            expect_everywhere(uniform(format, op, {format.sign()}), 1);
            expect_everywhere(uniform(format, op, {0}), 0);
        }
        expect_everywhere(uniform(format, DDP_LOGICAL_AND, {2, format.sign()}), 1);
        expect_everywhere(uniform(format, DDP_LOGICAL_XOR, {2, format.sign()}), 0);
        expect_everywhere(uniform(format, DDP_BIT_AND, {0b1100, 0b1010}), 0b1000);
        expect_everywhere(uniform(format, DDP_BIT_OR, {0b1100, 0b1010}), 0b1110);
        expect_everywhere(uniform(format, DDP_BIT_XOR, {0b1100, 0b1010}), 0b0110);
    }
}

TEST(Kernels, FusedPassRoundsEachProduct) {
    // The square's last term, 2^-24, survives only in a fused multiply-add.
    for (const std::vector<double> &values :
         {std::vector<double>{-1 - 0x1p-11, 1 + 0x1p-12}, {-1 - 0x1p-11, 1 + 0x1p-12, 0}}) {
        Problem problem = uniform_floats(float32, DDP_SUM, values);
        problem.multipliers = {1, 1 + 0x1p-12, 1};
        expect_everywhere(problem, 0);
    }
}

TEST(Kernels, IntegersWrapButTheirAveragesAreExact) {
    const uint64_t minus_one = UINT64_MAX;
    expect_everywhere(uniform(int8, DDP_SUM, {127, 1}), 0x80);
    expect_everywhere(uniform(uint8, DDP_PROD, {16, 17}), 16);
    for (const Format &format : {int8, int32, int64}) {
        uint64_t lowest = format.sign();
        uint64_t highest = lowest - 1;
        expect_everywhere(uniform(format, DDP_AVG, {minus_one, 0}), 0);
        Elements values(1024, highest);
        expect_everywhere(uniform(format, DDP_AVG, values), highest);
        values.back() = highest - 1;
        expect_everywhere(uniform(format, DDP_AVG, values), highest - 1);
        values.assign(1023, lowest);
        expect_everywhere(uniform(format, DDP_AVG, values), lowest);
        values.back() = lowest + 1;
        expect_everywhere(uniform(format, DDP_AVG, values), lowest + 1);
    }
}

TEST_P(FloatDtype, NegativeZeroIsBelowPositiveZero) {
    for (const Elements &zeros : {Elements{0, format.sign()}, Elements{format.sign(), 0}}) {
        expect_everywhere(uniform(format, DDP_MIN, zeros), format.sign());
        expect_everywhere(uniform(format, DDP_MAX, zeros), 0);
    }
    expect_everywhere(uniform(format, DDP_SUM, {format.sign(), format.sign()}), format.sign());
}

TEST_P(FloatDtype, AnyNanWinsAndIsStoredAsTheCanonicalOne) {
    uint64_t infinity = format.infinity();
    for (ddp_op op : all_ops)
        for (uint64_t nan : {infinity + 1, format.mask()})
            for (const Elements &values :
                 {Elements{nan}, {nan, infinity}, {infinity, nan}, {0, nan, infinity}})
                expect_everywhere(uniform(format, op, values), format.nan());
    expect_everywhere(uniform_floats(format, DDP_SUM, {INFINITY, -INFINITY}), format.nan());
}

// ---- 16-bit floats

Elements all_short_patterns() {
    Elements patterns(65536);
    std::iota(patterns.begin(), patterns.end(), 0);
    return patterns;
}

TEST_P(ShortFloat, EveryValueSurvivesTheRoundTrip) {
    Elements expected = all_short_patterns();
    for (uint64_t &pattern : expected)
        if ((pattern & ~format.sign()) > format.infinity()) pattern = format.nan();
    for (const kernel_set *kernels : runnable_sets()) {
        Outcome outcome = reduce(kernels, {format, DDP_SUM, {all_short_patterns()}});
        EXPECT_EQ(first_difference(outcome.result, expected), "") << kernels_name(kernels);
    }
}

TEST_P(ShortFloat, RoundsOnAndBesideEveryTie) {
    Elements values = all_short_patterns();
    Elements gaps; // from each value to the next one away from zero
    for (uint64_t pattern : values) {
        uint64_t binade = pattern & (format.sign() | format.infinity());
        gaps.push_back(format.encode(format.decode(binade + 1) - format.decode(binade)));
    }
    for (double part : {0.5 - 0x1p-13, 0.5, 0.5 + 0x1p-13})
        check({format, DDP_SUM, {values, gaps}, {1, part}});
}

// ---- Statistics

TEST_P(FloatDtype, StatisticsSeeOneOutlierAnywhere) {
    uint64_t largest = format.infinity() - 1; // squared, it overflows all but a wider type
    for (uint64_t outlier : {largest | format.sign(), format.infinity(), format.mask()}) {
        for (size_t index = 0; index < 83 && !HasFailure(); index++) {
            Problem problem{format, DDP_SUM, {ordinary_values(random, format, 83)}, {1}};
            problem.sources[0][index] = outlier;
            if (index % 2) {
                problem.sources.emplace_back(83, 0);
                problem.multipliers.push_back(1);
            }
            check(problem);
        }
    }
}

TEST_P(FloatDtype, StatisticsAreAddedToEarlierOnes) {
    Problem problem = uniform_floats(format, DDP_SUM, {1, -4});
    problem.multipliers = {2, 1};
    for (const kernel_set *kernels : runnable_sets()) {
        expect_same_stats(reduce(kernels, problem, {}, {10, 1, false}).stats,
                          {10 + 4 * every_loop, 2, false});
        EXPECT_EQ(reduce(kernels, problem, {}, {0, 7, false}).stats.max_abs, 7);
        EXPECT_TRUE(reduce(kernels, problem, {}, {0, 0, true}).stats.not_finite);
    }
}

TEST(Kernels, StatisticsSeeAnOverflowThatOnlyStoringCauses) {
    Elements large(64, float16.encode(40000));
    Problem problem{float16, DDP_SUM, {large, large}, {1, 1}};
    for (const kernel_set *kernels : runnable_sets())
        EXPECT_TRUE(reduce(kernels, problem).stats.not_finite) << kernels_name(kernels);
}

// ---- The caller's floating-point mode

TEST_P(FloatDtype, CallersModeIsNeitherUsedNorLost) {
    std::vector<Problem> problems = random_problems(random, format, 3, every_loop);
    problems.push_back(uniform(format, DDP_SUM, {1, 2})); // subnormals
    problems.push_back(uniform_floats(format, DDP_SUM, {INFINITY, -INFINITY}));
    problems.push_back({format, DDP_SUM, {ordinary_values(random, format, every_loop)}, {0.1}});
    uint64_t default_mode = read_mode();
    for (const kernel_set *kernels : runnable_sets()) {
        for (const Problem &problem : problems) {
            Outcome expected = reduce(kernels, problem);
            for (uint64_t mode : foreign_modes) {
                write_mode(mode);
                Outcome outcome = reduce(kernels, problem);
                uint64_t mode_afterwards = read_mode();
                write_mode(default_mode);

                SCOPED_TRACE(testing::Message() << kernels_name(kernels) << ", mode " << mode);
                EXPECT_EQ(mode_afterwards, mode);
                EXPECT_EQ(first_difference(outcome.result, expected.result), "");
                expect_same_stats(outcome.stats, expected.stats);
            }
        }
    }
}

} // namespace
