#include "host_kernels.h"

#include <array>

#include "kernels/cuda/threads.h"

namespace cuda_double {
namespace {

using namespace ddp;

// Turns the device's addresses into the host's. One that the device cannot reach faults it.
struct Translator {
    int device;
    bool is_sound = true;

    template <typename T> void operator()(T *&pointer, size_t bytes, size_t alignment) {
        if (bytes == 0) return;
        pointer = reinterpret_cast<T *>(reach(device, pointer, bytes));
        if (pointer && reinterpret_cast<uintptr_t>(pointer) % alignment == 0) return;
        is_sound = false;
        cuda_double_fault(device);
    }

    template <typename T> void required(T *&pointer, size_t count = 1) {
        (*this)(pointer, count * sizeof(T), alignof(T));
    }

    template <typename T> void optional(T *&pointer, size_t count = 1) {
        if (pointer) required(pointer, count);
    }

    void operand(pass_operand &given) {
        optional(given.multiplier);
        optional(given.divisor);
        optional(given.guard);
    }
};

size_t size_of(ddp_dtype dtype) {
    if (dtype == DDP_FLOAT64) return 8;
    return dtype == DDP_FLOAT32 ? 4 : 2;
}

// In the order of the shuffles in kernels.cu, so that sums have a device's bits.
template <typename Thread> tally add_up_block(unsigned threads, Thread thread) {
    using Warp = std::array<tally, WARP_THREADS>;
    auto add_up_warp = [](Warp lanes) {
        for (unsigned distance = WARP_THREADS / 2; distance > 0; distance /= 2)
            for (unsigned lane = 0; lane < distance; lane++)
                lanes[lane] = sum_of(lanes[lane], lanes[lane + distance]);
        return lanes[0];
    };
    Warp of_warps{};
    for (unsigned warp = 0; warp < threads / WARP_THREADS; warp++) {
        Warp lanes;
        for (unsigned lane = 0; lane < WARP_THREADS; lane++)
            lanes[lane] = thread(warp * WARP_THREADS + lane);
        of_warps[warp] = add_up_warp(lanes);
    }
    return add_up_warp(of_warps);
}

struct Grid {
    unsigned blocks, threads;

    template <typename Thread> void run(Thread thread) const {
        for (unsigned block = 0; block < blocks; block++)
            for (unsigned each = 0; each < threads; each++) thread(Place{each, block, blocks});
    }
};

template <transform_op op> void transform(transform_launch launch, Grid grid, Translator to_host) {
    to_host.operand(launch.operand);
    to_host.optional(launch.tallies, grid.blocks);
    for (unsigned i = 0; i < launch.table.count; i++) {
        auto &entry = launch.table.entries[i];
        size_t in_size = size_of(launch.table.in_dtypes[i]);
        size_t out_size = size_of(launch.table.out_dtypes[i]);
        to_host(entry.in, entry.count * in_size, in_size);
        if (op == TRANSFORM_MEASURE) {
            entry.out = const_cast<void *>(entry.in);
        } else {
            to_host(entry.out, entry.count * out_size, out_size);
        }
    }
    double operand = 0;
    if (!to_host.is_sound || !resolve(launch.operand, &operand)) return;
    for (unsigned block = 0; block < grid.blocks; block++) {
        tally total = add_up_block(grid.threads, [&](unsigned thread) {
            return transform_thread<op>(launch, operand, {thread, block, grid.blocks});
        });
        if (launch.tallies) keep_tally(launch, block, total);
    }
}

constexpr auto measure = transform<TRANSFORM_MEASURE>;
constexpr auto scale = transform<TRANSFORM_SCALE>;
constexpr auto add = transform<TRANSFORM_ADD>;
constexpr auto clamp = transform<TRANSFORM_CLAMP>;

void finish(finish_launch launch, Grid grid, Translator to_host) {
    to_host.operand(launch.operand);
    to_host.required(launch.tallies, launch.count);
    to_host.optional(launch.divisor);
    to_host.required(launch.statistics);
    if (!to_host.is_sound) return;
    publish(launch, add_up_block(grid.threads,
                                 [&](unsigned thread) { return finish_thread(launch, thread); }));
}

void move(segment_table table, Grid grid, Translator to_host) {
    for (unsigned i = 0; i < table.count; i++) {
        to_host(table.entries[i].in, table.entries[i].count, 1);
        to_host(table.entries[i].out, table.entries[i].count, 1);
    }
    if (to_host.is_sound) grid.run([&](Place place) { move_thread(table, place); });
}

void combine(combine_launch launch, Grid grid, Translator to_host) {
    to_host.required(launch.parts, launch.count);
    to_host.optional(launch.spoiled);
    to_host.required(launch.total);
    if (to_host.is_sound) grid.run([&](Place) { combine_thread(launch); });
}

void compress(compress_launch launch, Grid grid, Translator to_host) {
    to_host.required(launch.in, launch.count);
    to_host.optional(launch.scale);
    to_host(launch.wire, launch.count * 2, 2);
    if (launch.residual) {
        to_host(launch.residual, launch.count * 2, 2);
        to_host(launch.next_residual, launch.count * 2, 2);
    }
    if (to_host.is_sound) grid.run([&](Place place) { compress_thread(launch, place); });
}

void count_step(scaler_launch launch, Grid grid, Translator to_host) {
    to_host.required(launch.record);
    to_host.required(launch.scale);
    to_host.required(launch.statistics);
    if (to_host.is_sound) grid.run([&](Place) { count_step_thread(launch); });
}

template <typename Launch, void (*kernel)(Launch, Grid, Translator)>
Work prepare(int device, unsigned blocks, unsigned threads, const void *argument) {
    return [=, launch = *static_cast<const Launch *>(argument)] {
        kernel(launch, {blocks, threads}, {device});
    };
}

} // namespace

const HostKernel *find_host_kernel(const std::string &name) {
#define ENTRY(kernel, Launch) {"ddp_" #kernel, prepare<Launch, kernel>},
    static const std::pair<const char *, HostKernel> kernels[] = {GPU_KERNELS(ENTRY)};
    for (const auto &[symbol, kernel] : kernels)
        if (name == symbol) return &kernel;
    return nullptr;
}

} // namespace cuda_double
