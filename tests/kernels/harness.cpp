#include "kernels/harness.h"

#include <algorithm>
#include <cstring>
#include <sstream>

#include <gtest/gtest.h>

namespace {

// Elements at a chosen offset from an allocation's start, with guard bytes on both sides.
class GuardedBuffer {
  public:
    GuardedBuffer(const Format &format, const Elements &elements, size_t misalignment)
        : element_bytes(format.bytes()), count(elements.size()), start(guard_bytes + misalignment),
          bytes(start + count * element_bytes + guard_bytes, guard) {
        for (size_t i = 0; i < count; i++)
            std::memcpy(&bytes[start + i * element_bytes], &elements[i], element_bytes);
    }

    void *data() { return &bytes[start]; }

    Elements elements() const {
        Elements result(count);
        for (size_t i = 0; i < count; i++)
            std::memcpy(&result[i], &bytes[start + i * element_bytes], element_bytes);
        return result;
    }

    bool guards_are_intact() const {
        auto is_guard = [](uint8_t byte) { return byte == guard; };
        return std::all_of(bytes.data(), &bytes[start], is_guard) &&
               std::all_of(bytes.end() - guard_bytes, bytes.end(), is_guard);
    }

  private:
    static constexpr int guard_bytes = 64;
    static constexpr uint8_t guard = 0xa5;
    size_t element_bytes, count, start;
    std::vector<uint8_t> bytes;
};

uint64_t special_value(Random &random, const Format &format) {
    Elements choices = {0, 1, format.sign() - 1, random() & format.mask()};
    if (format.is_float())
        choices.insert(choices.end(),
                       {0, format.min_normal() - 1, format.min_normal(), format.infinity() - 1,
                        format.infinity(), format.infinity() + 1, format.nan()});
    return choices[random() % choices.size()] ^ (random() % 2 ? format.sign() : 0);
}

} // namespace

std::vector<const kernel_set *> runnable_sets() {
    std::vector<const kernel_set *> sets;
    std::istringstream names(kernels_available());
    for (std::string name; names >> name;)
        EXPECT_EQ(kernels_select(name.c_str(), &sets.emplace_back()), DDP_OK);
    return sets;
}

// Floats lie between 1/2 and 2, so that long products stay finite. Integers are odd, so that long
// products do not wrap to zero.
Elements ordinary_values(Random &random, const Format &format, size_t count) {
    uint64_t half = format.is_float() ? format.encode(0.5) : 0;
    Elements values(count);
    for (uint64_t &value : values) {
        value = (random() | 1) & format.mask();
        if (format.is_float())
            value = (value & format.sign()) | (half + (random() & (2 * format.min_normal() - 1)));
    }
    return values;
}

// The sources of an element mostly agree, so that neither "and" nor "or" has a foregone result.
static Problem random_bits_problem(Random &random, const Format &format, ddp_op op,
                                   size_t source_count, size_t count) {
    Problem problem{format, op, std::vector<Elements>(source_count, Elements(count))};
    auto any_value = [&] {
        const uint64_t choices[] = {0, 0, uint64_t{1} << random() % format.bits, random()};
        return choices[random() % 4] & format.mask();
    };
    for (size_t index = 0; index < count; index++) {
        uint64_t usual = any_value();
        for (Elements &source : problem.sources)
            source[index] = random() % (source_count + 1) < 2 ? any_value() : usual;
    }
    return problem;
}

Problem random_problem(Random &random, const Format &format, ddp_op op, size_t source_count,
                       size_t count) {
    if (op >= DDP_BIT_AND) return random_bits_problem(random, format, op, source_count, count);
    Problem problem{format, op, {}};
    bool has_special_values = random() % 2;
    for (size_t source = 0; source < source_count; source++) {
        Elements &values = problem.sources.emplace_back(ordinary_values(random, format, count));
        for (uint64_t &value : values)
            if (has_special_values && random() % (source_count + 1) < 2)
                value = special_value(random, format);
    }
    return problem;
}

Outcome reduce(const kernel_set *kernels, const Problem &problem, Placement placement,
               reduce_stats earlier) {
    Random random(placement.seed);
    size_t source_count = problem.sources.size();
    size_t count = problem.sources[0].size();

    // The targets are drawn from the sources and from up to as many buffers again.
    size_t buffer_count =
        std::max(source_count + random() % 2 * placement.target_count, placement.target_count);
    const Elements stale(count, 0x5a);
    std::vector<GuardedBuffer> buffers;
    std::vector<void *> addresses;
    buffers.reserve(buffer_count);
    addresses.reserve(buffer_count);
    for (size_t i = 0; i < buffer_count; i++) {
        const Elements &contents = i < source_count ? problem.sources[i] : stale;
        addresses.push_back(buffers.emplace_back(problem.format, contents, random() % 64).data());
    }
    std::vector<void *> targets = addresses;
    std::shuffle(targets.begin(), targets.end(), random);
    targets.resize(placement.target_count);

    Outcome outcome{{}, earlier};
    bool fused = !problem.multipliers.empty();
    reduce_task task{problem.format.dtype,
                     problem.op,
                     count,
                     static_cast<int>(source_count),
                     static_cast<int>(targets.size()),
                     addresses.data(),
                     targets.data(),
                     problem.divisor,
                     fused ? problem.multipliers.data() : nullptr,
                     fused ? &outcome.stats : nullptr};
    kernels_reduce(kernels, &task);

    for (size_t i = 0; i < buffer_count; i++) {
        bool is_target = std::count(targets.begin(), targets.end(), addresses[i]) > 0;
        if (is_target && outcome.result.empty()) outcome.result = buffers[i].elements();
        const Elements &before = i < source_count ? problem.sources[i] : stale;
        EXPECT_EQ(first_difference(buffers[i].elements(), is_target ? outcome.result : before), "")
            << "in buffer " << i;
        EXPECT_TRUE(buffers[i].guards_are_intact()) << "around buffer " << i;
    }
    return outcome;
}

std::string first_difference(const Elements &actual, const Elements &expected) {
    if (actual.size() != expected.size()) return "the lengths differ";
    auto [found, wanted] = std::mismatch(actual.begin(), actual.end(), expected.begin());
    if (found == actual.end()) return "";
    std::ostringstream text;
    text << "element " << found - actual.begin() << " is " << std::hex << std::showbase << *found
         << ", not " << *wanted;
    return text.str();
}
