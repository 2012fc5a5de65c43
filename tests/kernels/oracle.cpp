#include "kernels/oracle.h"

#include <algorithm>
#include <cmath>

namespace {

// The exponent of the smallest subnormal.
int lowest_exponent(const Format &format) {
    int exponent_bits = format.bits - 1 - format.fraction_bits;
    return 2 - (1 << (exponent_bits - 1)) - format.fraction_bits;
}

template <class Float> Float combine(ddp_op op, Float a, Float b) {
    if (op == DDP_SUM || op == DDP_AVG) return a + b;
    if (op == DDP_PROD) return a * b;
    if (std::isnan(a) || std::isnan(b)) return NAN;
    bool a_is_lower = std::signbit(a) != std::signbit(b) ? std::signbit(a) : a < b;
    return a_is_lower == (op == DDP_MIN) ? a : b;
}

template <class Float> uint64_t expected_float(const Problem &problem, size_t index) {
    Float total = 0;
    for (size_t source = 0; source < problem.sources.size(); source++) {
        auto term = static_cast<Float>(problem.format.decode(problem.sources[source][index]));
        if (!problem.multipliers.empty()) term *= static_cast<Float>(problem.multipliers[source]);
        total = source == 0 ? term : combine(problem.op, total, term);
    }
    double divisor =
        problem.divisor != 0 ? problem.divisor : static_cast<double>(problem.sources.size());
    if (problem.op == DDP_AVG) total /= static_cast<Float>(divisor);
    return problem.format.encode(total);
}

// Bitwise and logical ops, by counting the sources that have any bit of `bits`.
bool expected_truth(const Problem &problem, size_t index, uint64_t bits) {
    size_t count = 0;
    for (const Elements &source : problem.sources) count += (source[index] & bits) != 0;
    if (problem.op == DDP_BIT_AND || problem.op == DDP_LOGICAL_AND)
        return count == problem.sources.size();
    return problem.op == DDP_BIT_OR || problem.op == DDP_LOGICAL_OR ? count > 0 : count % 2 == 1;
}

uint64_t expected_bits(const Problem &problem, size_t index) {
    if (problem.op >= DDP_LOGICAL_AND) return expected_truth(problem, index, problem.format.mask());
    uint64_t result = 0;
    for (uint64_t bit = problem.format.sign(); bit != 0; bit /= 2)
        if (expected_truth(problem, index, bit)) result += bit;
    return result;
}

uint64_t expected_integer(const Problem &problem, size_t index) {
    const Format &format = problem.format;
    std::vector<__int128_t> values;
    __int128_t sum = 0;
    uint64_t product = 1;
    for (const Elements &source : problem.sources) {
        bool negative = format.dtype != DDP_UINT8 && source[index] >= format.sign();
        values.push_back(source[index] - (negative ? __int128_t{1} << format.bits : 0));
        sum += values.back();
        product *= source[index];
    }
    __int128_t result = sum;
    if (problem.op == DDP_AVG) result = sum / static_cast<int>(values.size());
    if (problem.op == DDP_PROD) result = product;
    if (problem.op == DDP_MIN) result = *std::min_element(values.begin(), values.end());
    if (problem.op == DDP_MAX) result = *std::max_element(values.begin(), values.end());
    return static_cast<uint64_t>(result) & format.mask();
}

} // namespace

double Format::decode(uint64_t pattern) const {
    uint64_t magnitude = pattern & ~sign();
    if (magnitude > infinity()) return NAN;
    int binade = std::max(static_cast<int>(magnitude >> fraction_bits) - 1, 0);
    uint64_t steps = magnitude - binade * min_normal();
    double value = magnitude == infinity()
                       ? INFINITY
                       : std::ldexp(static_cast<double>(steps), lowest_exponent(*this) + binade);
    return pattern & sign() ? -value : value;
}

uint64_t Format::encode(double value) const {
    if (std::isnan(value)) return nan();
    uint64_t negative = std::signbit(value) ? sign() : 0;
    if (std::isinf(value)) return negative | infinity();
    if (value == 0) return negative;
    int binade = std::max(std::ilogb(value) - fraction_bits - lowest_exponent(*this), 0);
    double steps = std::nearbyint(std::ldexp(std::fabs(value), -lowest_exponent(*this) - binade));
    return negative | std::min(binade * min_normal() + static_cast<uint64_t>(steps), infinity());
}

Elements expected_result(const Problem &problem) {
    Elements result(problem.sources[0].size());
    for (size_t index = 0; index < result.size(); index++) {
        if (problem.op >= DDP_BIT_AND)
            result[index] = expected_bits(problem, index);
        else if (!problem.format.is_float())
            result[index] = expected_integer(problem, index);
        else if (problem.format.bits == 64)
            result[index] = expected_float<double>(problem, index);
        else
            result[index] = expected_float<float>(problem, index);
    }
    return result;
}
