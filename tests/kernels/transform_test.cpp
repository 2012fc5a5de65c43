// Scaling, casts, accumulation and clamping in every kernel set, against the formats' definitions.
#include <gtest/gtest.h>

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>

#include "kernels/harness.h"

extern "C" {
#include "kernels/transform.h"
}

namespace {

struct Case {
    transform_op op;
    Format from, to;
    Elements in, out;
    double operand;
};

constexpr unsigned char guard = 0xa5;

std::vector<unsigned char> place(const Format &format, const Elements &values, size_t margin) {
    std::vector<unsigned char> bytes(values.size() * format.bytes() + 2 * margin, guard);
    for (size_t i = 0; i < values.size(); i++)
        std::memcpy(&bytes[margin + i * format.bytes()], &values[i], format.bytes());
    return bytes;
}

Outcome run(const kernel_set *kernels, const Case &given, size_t margin) {
    const auto in = place(given.from, given.in, margin);
    const auto before = place(given.to, given.out, margin);
    // The margin alone decides the output's alignment.
    std::vector<unsigned char> room(before.size() + 64);
    unsigned char *out = room.data() + -reinterpret_cast<uintptr_t>(room.data()) % 64;
    std::copy(before.begin(), before.end(), out);
    Outcome outcome{Elements(given.out.size()), {}};
    transform_task task{};
    task.op = given.op;
    task.in_dtype = given.from.dtype;
    task.out_dtype = given.to.dtype;
    task.count = given.in.size();
    task.in = in.data() + margin;
    task.out = out + margin;
    task.operand = given.operand;
    task.stats = &outcome.stats;
    kernels_transform(kernels, &task);
    for (size_t i = 0; i < task.count; i++)
        std::memcpy(&outcome.result[i], &out[margin + i * given.to.bytes()], given.to.bytes());
    const auto after = place(given.to, outcome.result, margin);
    EXPECT_TRUE(std::equal(after.begin(), after.end(), out)) << "it wrote outside its output";
    return outcome;
}

Elements expected_of(const Case &given) {
    const Format &wide = given.to.bits == 64 ? float64 : float32;
    const auto round = [&](double value) { return wide.decode(wide.encode(value)); };
    const double operand = round(given.operand);
    Elements expected = given.out;
    for (size_t i = 0; i < expected.size() && given.op != TRANSFORM_MEASURE; i++) {
        double value = given.from.decode(given.in[i]);
        value = given.op == TRANSFORM_CLAMP ? std::clamp(value, -operand, operand)
                                            : round(value * operand);
        if (given.op == TRANSFORM_ADD) value = round(value + given.to.decode(given.out[i]));
        expected[i] = std::isnan(value) ? given.to.nan() : given.to.encode(value);
    }
    return expected;
}

void check(const Case &given, size_t margin = 64) {
    const Elements expected = expected_of(given);
    long double squares = 0;
    double largest = 0;
    bool not_finite = false;
    for (uint64_t bits : given.op == TRANSFORM_MEASURE ? given.in : expected) {
        const double value = given.to.decode(bits);
        squares += static_cast<long double>(value) * value;
        largest = std::max(largest, std::fabs(value));
        not_finite |= !std::isfinite(value);
    }
    double first_squares = -1;
    for (const kernel_set *kernels : runnable_sets()) {
        SCOPED_TRACE(std::string(kernels_name(kernels)) + ": op " + std::to_string(given.op) +
                     " from " + given.from.name + " to " + given.to.name);
        const Outcome found = run(kernels, given, margin);
        ASSERT_EQ(first_difference(found.result, expected), "");
        ASSERT_EQ(found.stats.not_finite, not_finite);
        if (not_finite) continue;
        EXPECT_EQ(found.stats.max_abs, largest);
        if (first_squares < 0) first_squares = found.stats.sum_of_squares;
        EXPECT_EQ(found.stats.sum_of_squares, first_squares);
        const double wanted = static_cast<double>(squares);
        if (std::isfinite(wanted) && wanted > 1e-290) {
            EXPECT_NEAR(found.stats.sum_of_squares, wanted, wanted * 1e-12);
        }
    }
}

void check_cast(const Format &from, const Format &to, const Elements &values) {
    check({TRANSFORM_SCALE, from, to, values, Elements(values.size()), 1});
}

TEST(KernelsTransform, All65536ValuesOfBoth16BitFormatsConvertToEveryFormat) {
    Elements all(65536);
    for (size_t i = 0; i < all.size(); i++) all[i] = i;
    for (const Format &from : {float16, bfloat16})
        for (const Format &to : {float32, float16, bfloat16}) check_cast(from, to, all);
}

TEST(KernelsTransform, EveryTieAndItsNeighboursRoundToNearestEven) {
    for (const Format &to : {float16, bfloat16}) {
        Elements values = {
            float32.infinity(),    float32.nan(), float32.infinity() + 1, float32.mask(), 1,
            float32.infinity() - 1};
        for (uint64_t low = 0; low < to.infinity(); low++) {
            // Above the largest value, the gap is as wide as below it.
            const uint64_t start = low + 1 < to.infinity() ? low : low - 1;
            const double gap = to.decode(start + 1) - to.decode(start);
            const uint64_t tie = float32.encode(to.decode(low) + gap / 2);
            for (uint64_t bits : {tie - 1, tie, tie + 1})
                values.insert(values.end(), {bits, bits | float32.sign()});
        }
        check_cast(float32, to, values);
    }
}

TEST(KernelsTransform, EveryOpMatchesTheOracleAtAnyLengthAndAlignment) {
    Random random(6);
    const auto values = [&](const Format &format, size_t count) {
        return random_problem(random, format, DDP_SUM, 1, count).sources[0];
    };
    const double operands[] = {1, 0x1p-16, 0.3, 1000.1, 0};
    for (transform_op op : {TRANSFORM_MEASURE, TRANSFORM_SCALE, TRANSFORM_ADD, TRANSFORM_CLAMP}) {
        const bool casts = op == TRANSFORM_SCALE || op == TRANSFORM_ADD;
        for (const Format &from : {float32, float64, float16, bfloat16}) {
            for (const Format &to : {float32, float64, float16, bfloat16}) {
                if (from.dtype != to.dtype && (!casts || from.bits == 64 || to.bits == 64))
                    continue;
                for (size_t count = 0; count < 100; count += 1 + count / 20) {
                    check({op, from, to, values(from, count), values(to, count),
                           operands[random() % 5]},
                          64 + random() % 64);
                }
            }
        }
    }
}

TEST(KernelsTransform, ACopyThatIsLargeEnoughToPassTheCachesByMatchesTheOracle) {
    Random random(8);
    Elements values = ordinary_values(random, float32, (1 << 19) + 21);
    check({TRANSFORM_SCALE, float32, float32, values, Elements(values.size()), 0.3});
    values[1000] = float32.infinity() + 1;
    check_cast(float32, float32, values);
}

TEST(KernelsTransform, TheCallersRoundingModeChangesNothingAndIsKept) {
    Random random(7);
    const Case given = {TRANSFORM_SCALE, float32, float16, ordinary_values(random, float32, 99),
                        Elements(99),    0.3};
    const Elements expected = expected_of(given);
    for (const kernel_set *kernels : runnable_sets()) {
        std::fesetround(FE_UPWARD);
        const Outcome found = run(kernels, given, 64);
        EXPECT_EQ(std::fegetround(), FE_UPWARD);
        std::fesetround(FE_TONEAREST);
        EXPECT_EQ(first_difference(found.result, expected), "");
    }
}

} // namespace
