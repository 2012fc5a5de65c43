// Holds the passes on a device to the CPU's scalar reference, bit for bit. It needs no GoogleTest,
// since a machine with a GPU may have none, and runs with the real driver or with its double.
//
// Usage: passes_check CASE... For each case it prints a digest of all the statistics that it saw,
// which must be the same on every device.
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <random>

#include "gpu/device_memory.h"

extern "C" {
#include "base/dtype.h"
#include "base/hash.h"
#include "train/tensors.h"
}

namespace {

using Bytes = std::vector<unsigned char>;
using Statistics = ddp_device_statistics;

constexpr ddp_dtype narrow_floats[] = {DDP_FLOAT32, DDP_FLOAT16, DDP_BFLOAT16};
constexpr Statistics unwritten = {-1, -2, -3, -4};

void expect(bool holds, const std::string &what) {
    if (!holds) throw std::runtime_error(what);
}

// Buffers that lie side by side on the host, with gaps, and at the same offsets on the device.
struct Layout {
    struct Pair {
        size_t in, out, count;
        ddp_dtype in_dtype, out_dtype;
    };
    Bytes memory;
    std::vector<Pair> pairs;

    size_t add(size_t count, ddp_dtype dtype, size_t misalignment) {
        size_t start = (memory.size() / 16 + 1) * 16 + misalignment * dtype_size(dtype);
        memory.resize(start + count * dtype_size(dtype) + 16, 0x5A);
        return start;
    }

    std::vector<gpu_segment> segments(unsigned char *base) const {
        std::vector<gpu_segment> all;
        all.reserve(pairs.size());
        for (const Pair &each : pairs) {
            all.push_back(
                {base + each.in, base + each.out, each.count, each.in_dtype, each.out_dtype});
        }
        return all;
    }
};

enum class Values { ordinary, any_bits };

class Checker {
  public:
    uint64_t digest = HASH_START;

    Checker() {
        must(kernels_select("scalar", &reference_));
        must(gpu_load_kernels(device_, "passes_check"));
        must(gpu_workspace_create(device_, &workspace_));
    }
    ~Checker() { gpu_workspace_destroy(device_, workspace_); }
    Checker(const Checker &) = delete;
    Checker &operator=(const Checker &) = delete;

    void lists() {
        for (transform_op op : {TRANSFORM_MEASURE, TRANSFORM_SCALE, TRANSFORM_ADD, TRANSFORM_CLAMP})
            for (Values values : {Values::ordinary, Values::any_bits})
                for (size_t length : {0, 1, 40, 300})
                    transform(random_list(op, length, values), {op, 0.3});
    }

    // Every 16-bit pattern, and every float32 that is at or next to a tie of either format.
    void roundings() {
        for (ddp_dtype in : narrow_floats) {
            const Bytes values = in == DDP_FLOAT32 ? near_ties() : all_halves();
            for (ddp_dtype out : narrow_floats) {
                Layout layout;
                add_pair(layout, values.size() / dtype_size(in), in, out, false, Values::any_bits);
                memcpy(&layout.memory[layout.pairs[0].in], values.data(), values.size());
                for (double factor : {1.0, 0x1p-16, 3.0})
                    transform(layout, {TRANSFORM_SCALE, factor});
                transform(layout, {TRANSFORM_ADD, -0.7});
            }
        }
    }

    void blame() {
        for (size_t first : {0, 127, 128, 299}) {
            Layout layout;
            for (size_t i = 0; i < 300; i++) {
                add_pair(layout, i == first ? 9001 : 1 + below(50), DDP_FLOAT32, DDP_FLOAT32, true,
                         Values::ordinary);
                if (i < first || (i > first && i % 7 != 0)) continue;
                const float bad = i % 2 ? INFINITY : NAN;
                size_t place = layout.pairs[i].count - 1 - i % 2 * (layout.pairs[i].count / 2);
                memcpy(&layout.memory[layout.pairs[i].in + 4 * place], &bad, 4);
            }
            expect(transform(layout, {TRANSFORM_MEASURE, 1}).tensor == static_cast<int>(first),
                   "another tensor is blamed");
        }
    }

    void alignment() {
        for (ddp_dtype dtype : {DDP_FLOAT32, DDP_FLOAT16, DDP_FLOAT64}) {
            Bytes values(40001 * dtype_size(dtype));
            fill(values.data(), 40001, dtype, Values::ordinary);
            double aligned = 0;
            for (size_t shift = 0; shift < 8; shift++) {
                Layout layout;
                size_t start = layout.add(40001, dtype, shift);
                memcpy(&layout.memory[start], values.data(), values.size());
                layout.pairs.push_back({start, start, 40001, dtype, dtype});
                double sum = transform(layout, {TRANSFORM_SCALE, 1.1}).sum_of_squares;
                if (shift == 0) aligned = sum;
                expect(sum == aligned, "the sum depends on the alignment");
            }
        }
    }

    // More tiles than a launch has blocks, so that each block takes several.
    void large() {
        Layout layout;
        add_pair(layout, 5, DDP_FLOAT16, DDP_FLOAT16, true, Values::ordinary);
        add_pair(layout, (size_t{130} << 17) + 3, DDP_FLOAT64, DDP_FLOAT64, true, Values::ordinary);
        add_pair(layout, 70001, DDP_FLOAT32, DDP_FLOAT32, true, Values::ordinary);
        transform(layout, {TRANSFORM_SCALE, 0.3});
    }

    void operands() {
        const Layout layout = random_list(TRANSFORM_CLAMP, 20, Values::ordinary);
        const OnDevice<float> numbers(device_, {3.0F, 7.0F});
        gpu_pass pass{};
        pass.op = TRANSFORM_SCALE;
        pass.operand = 0.1;
        pass.multiplier = numbers.data();
        pass.divisor = numbers.data() + 1;
        const tensor_pass plain = {TRANSFORM_SCALE, 0.1 * 3 / 7};
        const Statistics found = transform(layout, plain, pass);

        pass.statistics_divisor = numbers.data() + 1;
        Bytes memory = layout.memory;
        const Statistics divided = on_device(layout, pass, &memory);
        expect(divided.sum_of_squares == found.sum_of_squares / 7 / 7 &&
                   divided.max_abs == found.max_abs / 7,
               "the statistics are not divided");
    }

    void clips() {
        const Layout layout = random_list(TRANSFORM_CLAMP, 20, Values::ordinary);
        const OnDevice<float> multiplier(device_, {4.0F});
        const Statistics guards[] = {{50.3, 2.7, 0, -1}, {0.1, 0.1, 0, -1}, {50.3, 2.7, 1, 0}};
        for (ddp_clip kind : {DDP_CLIP_NORM_2, DDP_CLIP_NORM_INFINITY, DDP_CLIP_VALUE}) {
            for (const Statistics &given : guards) {
                const OnDevice<Statistics> guard(device_, {given});
                gpu_pass pass{};
                pass.operand = 0.4;
                pass.multiplier = multiplier.data();
                pass.guard = guard.data();
                pass.clip = kind;
                if (&given != guards) {
                    Bytes memory = layout.memory;
                    expect(on_device(layout, pass, &memory).tensor == unwritten.tensor &&
                               memory == layout.memory,
                           "a clip that should do nothing wrote something");
                } else if (kind == DDP_CLIP_VALUE) {
                    transform(layout, {TRANSFORM_CLAMP, 0.4 * 4}, pass);
                } else {
                    double norm = kind == DDP_CLIP_NORM_2 ? std::sqrt(50.3) : 2.7;
                    transform(layout, {TRANSFORM_SCALE, 0.4 / (norm + 1e-6)}, pass);
                }
            }
        }
    }

    void moves() {
        Layout layout;
        for (size_t i = 0; i < 200; i++) {
            const ddp_dtype dtypes[] = {DDP_UINT8, DDP_FLOAT16, DDP_FLOAT32, DDP_INT64};
            add_pair(layout, random_count(), dtypes[i % 4], dtypes[i % 4], false, Values::any_bits);
        }
        const OnDevice<unsigned char> memory(device_, layout.memory);
        must(gpu_move(device_, layout.segments(memory.data()).data(), layout.pairs.size(),
                      device_.stream));
        Bytes expected = layout.memory;
        for (const gpu_segment &each : layout.segments(expected.data()))
            memcpy(each.out, each.in, each.count * dtype_size(each.in_dtype));
        expect_equal(memory.read(), expected, layout);
    }

    void totals() {
        const OnDevice<Statistics> parts(
            device_, {{1e16, 2, 0, -1}, {1, 5, 0, -1}, {1, 3, 0, -1}, {INFINITY, INFINITY, 1, 4}});
        const OnDevice<uint32_t> words(device_, {0, 9});
        auto total = [&](size_t count, const uint32_t *spoiled) {
            must(gpu_combine_statistics(device_, parts.data(), count, spoiled, statistics_.data(),
                                        device_.stream));
            return statistics_.read()[0];
        };
        // In any other order the ones would count.
        for (const Statistics &sum : {total(3, nullptr), total(3, words.data())}) {
            expect(sum.sum_of_squares == 1e16 && sum.max_abs == 5 && sum.not_finite == 0 &&
                       sum.tensor == -1,
                   "a wrong total");
        }
        for (const Statistics &sum : {total(4, nullptr), total(3, words.data() + 1)}) {
            expect(std::isinf(sum.sum_of_squares) && std::isinf(sum.max_abs) &&
                       sum.not_finite == 1 && sum.tensor == -1,
                   "a total is finite");
        }
    }

    void compression() {
        for (ddp_dtype dtype : {DDP_FLOAT16, DDP_BFLOAT16})
            for (Values values : {Values::ordinary, Values::any_bits})
                for (size_t count : {1, 4096, 9003, 9004})
                    for (bool has_residual : {false, true})
                        compress(dtype, values, count, has_residual);
    }

  private:
    size_t below(size_t bound) { return random_() % bound; }
    size_t random_misalignment() { return below(2) ? 0 : below(8); }

    size_t random_count() {
        const size_t edges[] = {0, 2048, 4096, 8192};
        if (below(8) != 0) return below(below(4) ? 70 : 3000);
        return std::max<size_t>(edges[below(4)] + below(3), 1) - 1;
    }

    void on_host(tensor_pass pass, const gpu_segment &segment, reduce_stats *stats = nullptr) {
        const transform_task task = {pass.op,    segment.in_dtype, segment.out_dtype, segment.count,
                                     segment.in, segment.out,      pass.operand,      stats};
        kernels_transform(reference_, &task);
    }

    void fill(unsigned char *data, size_t count, ddp_dtype dtype, Values values) {
        const size_t size = dtype_size(dtype);
        for (size_t i = 0; i < count; i++) {
            const uint64_t bits = random_();
            const double wide = static_cast<double>(static_cast<int64_t>(bits)) * 0x1p-61;
            const auto narrow = static_cast<float>(wide);
            if (values == Values::any_bits) {
                memcpy(data + i * size, &bits, size);
            } else if (dtype == DDP_FLOAT64) {
                memcpy(data + i * size, &wide, size);
            } else {
                on_host({TRANSFORM_SCALE, 1}, {&narrow, data + i * size, 1, DDP_FLOAT32, dtype});
            }
        }
    }

    size_t add_buffer(Layout &layout, size_t count, ddp_dtype dtype, Values values) {
        size_t start = layout.add(count, dtype, random_misalignment());
        fill(&layout.memory[start], count, dtype, values);
        return start;
    }

    void add_pair(Layout &layout, size_t count, ddp_dtype in, ddp_dtype out, bool is_in_place,
                  Values values) {
        size_t from = add_buffer(layout, count, in, values);
        size_t to = is_in_place ? from : add_buffer(layout, count, out, values);
        layout.pairs.push_back({from, to, count, in, out});
    }

    Layout random_list(transform_op op, size_t length, Values values) {
        Layout layout;
        for (size_t i = 0; i < length; i++) {
            bool is_in_place = op == TRANSFORM_MEASURE || op == TRANSFORM_CLAMP || below(4) == 0;
            ddp_dtype in = below(6) == 0 ? DDP_FLOAT64 : narrow_floats[below(3)];
            ddp_dtype out = is_in_place || in == DDP_FLOAT64 ? in : narrow_floats[below(3)];
            add_pair(layout, random_count(), in, out, is_in_place, values);
        }
        return layout;
    }

    template <typename T> static Bytes bytes_of(const std::vector<T> &values) {
        const auto *start = reinterpret_cast<const unsigned char *>(values.data());
        return {start, start + values.size() * sizeof(T)};
    }

    static Bytes all_halves() {
        std::vector<uint16_t> all(1 << 16);
        for (size_t i = 0; i < all.size(); i++) all[i] = static_cast<uint16_t>(i);
        return bytes_of(all);
    }

    static Bytes near_ties() {
        std::vector<uint32_t> all;
        for (uint32_t high = 0; high < 1 << 16; high++) {
            const uint32_t exponent = high >> 7 & 0xFF;
            const bool fits_float16 = exponent > 127 - 27 && exponent < 127 + 17;
            for (uint32_t low = 0; low < 1 << 16; low += fits_float16 ? 0x1000 : 0x8000)
                for (uint32_t step : {~0U, 0U, 1U}) all.push_back((high << 16) + low + step);
        }
        return bytes_of(all);
    }

    static void expect_equal(const Bytes &found, const Bytes &expected, const Layout &layout) {
        if (found == expected) return;
        size_t at = 0;
        while (found[at] == expected[at]) at++;
        std::string where = "byte " + std::to_string(at) + " is " + std::to_string(found[at]) +
                            " and not " + std::to_string(expected[at]);
        for (const Layout::Pair &each : layout.pairs) {
            size_t element = (at - each.out) / dtype_size(each.out_dtype);
            if (at < each.out || element >= each.count) continue;
            where += ": element " + std::to_string(element) + " of " + std::to_string(each.count) +
                     ", from " + dtype_name(each.in_dtype) + " to " + dtype_name(each.out_dtype);
        }
        expect(false, where);
    }

    Statistics on_device(const Layout &layout, gpu_pass pass, Bytes *result) {
        const OnDevice<unsigned char> memory(device_, layout.memory);
        statistics_.write({unwritten});
        pass.statistics = statistics_.data();
        pass.workspace = workspace_;
        must(gpu_transform(device_, &pass, layout.segments(memory.data()).data(),
                           layout.pairs.size(), device_.stream));
        *result = memory.read();
        const Statistics found = statistics_.read()[0];
        digest = hash_bytes(digest, &found, sizeof found);
        return found;
    }

    // `pass` must come to the same as `plain`.
    Statistics transform(const Layout &layout, tensor_pass plain, const gpu_pass &pass) {
        Bytes result;
        const Statistics found = on_device(layout, pass, &result);
        Bytes expected = layout.memory;
        reduce_stats stats{};
        int32_t blamed = -1;
        int32_t index = 0;
        for (const gpu_segment &each : layout.segments(expected.data())) {
            on_host(plain, each, &stats);
            if (stats.not_finite && blamed < 0) blamed = index;
            index++;
        }
        expect_equal(result, expected, layout);
        expect(found.tensor == blamed && found.not_finite == (blamed >= 0 ? 1.0F : 0.0F),
               "blames " + std::to_string(found.tensor) + " and not " + std::to_string(blamed));
        if (stats.not_finite) stats.sum_of_squares = stats.max_abs = INFINITY;
        expect(found.max_abs == stats.max_abs, "max_abs differs");
        // The two add in different orders.
        expect(found.sum_of_squares == stats.sum_of_squares ||
                   std::abs(found.sum_of_squares / stats.sum_of_squares - 1) < 1e-12,
               "sum_of_squares differs");
        return found;
    }

    Statistics transform(const Layout &layout, tensor_pass plain) {
        gpu_pass pass{};
        pass.op = plain.op;
        pass.operand = plain.operand;
        return transform(layout, plain, pass);
    }

    void compress(ddp_dtype dtype, Values values, size_t count, bool has_residual) {
        constexpr double factor = 100;
        constexpr float scale = 384;
        Layout layout;
        add_pair(layout, count, DDP_FLOAT32, dtype, false, values);
        add_pair(layout, count, DDP_BFLOAT16, DDP_BFLOAT16, false, values);
        const OnDevice<unsigned char> memory(device_, layout.memory);
        const OnDevice<float> scale_there(device_, {scale});
        const auto there = layout.segments(memory.data());
        const gpu_compression task = {static_cast<const float *>(there[0].in),
                                      there[0].out,
                                      count,
                                      dtype,
                                      factor,
                                      scale_there.data(),
                                      has_residual ? there[1].in : nullptr,
                                      has_residual ? there[1].out : nullptr};
        must(gpu_compress(device_, &task, device_.stream));

        Bytes expected = layout.memory;
        const auto here = layout.segments(expected.data());
        std::vector<float> buffer(count);
        float *exact = buffer.data();
        const double wire_scale = dtype == DDP_FLOAT16 ? scale : 1;
        on_host({TRANSFORM_SCALE, factor / scale},
                {here[0].in, exact, count, DDP_FLOAT32, DDP_FLOAT32});
        if (has_residual)
            on_host({TRANSFORM_ADD, 1}, {here[1].in, exact, count, DDP_BFLOAT16, DDP_FLOAT32});
        on_host({TRANSFORM_SCALE, wire_scale}, {exact, here[0].out, count, DDP_FLOAT32, dtype});
        on_host({TRANSFORM_ADD, -1 / wire_scale}, {here[0].out, exact, count, dtype, DDP_FLOAT32});
        if (has_residual)
            on_host({TRANSFORM_SCALE, 1}, {exact, here[1].out, count, DDP_FLOAT32, DDP_BFLOAT16});
        expect_equal(memory.read(), expected, layout);
    }

    Device device_;
    OnDevice<Statistics> statistics_{device_, {unwritten}};
    gpu_workspace *workspace_ = nullptr;
    const kernel_set *reference_ = nullptr;
    std::mt19937_64 random_{7};
};

constexpr std::pair<const char *, void (Checker::*)()> cases[] = {
    {"lists", &Checker::lists},   {"roundings", &Checker::roundings},
    {"blame", &Checker::blame},   {"alignment", &Checker::alignment},
    {"large", &Checker::large},   {"operands", &Checker::operands},
    {"clips", &Checker::clips},   {"moves", &Checker::moves},
    {"totals", &Checker::totals}, {"compression", &Checker::compression},
};

void run_case(const std::string &wanted) {
    for (const auto &[name, run] : cases) {
        if (wanted != name) continue;
        Checker checker;
        (checker.*run)();
        printf("%s %016" PRIx64 "\n", name, checker.digest);
        return;
    }
    expect(false, "there is no such case");
}

} // namespace

int main(int count, char **arguments) {
    int failures = count < 2;
    for (int i = 1; i < count; i++) {
        try {
            run_case(arguments[i]);
        } catch (const std::exception &error) {
            fprintf(stderr, "%s: %s\n", arguments[i], error.what());
            failures++;
        }
    }
    return failures > 0;
}
