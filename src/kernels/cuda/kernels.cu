// The kernels' entry points, and the only steps in which threads meet. The rest is in threads.h.
#include "kernels/cuda/threads.h"

namespace ddp {
namespace {

ON_DEVICE Place here() { return {threadIdx.x, blockIdx.x, gridDim.x}; }

ON_DEVICE tally add_up_warp(tally own) {
    UNROLL
    for (int distance = WARP_THREADS / 2; distance > 0; distance /= 2) {
        own = sum_of(own, {__shfl_down_sync(~0U, own.squares, distance),
                           __shfl_down_sync(~0U, own.peak, distance)});
    }
    return own;
}

// Only thread 0 gets the total.
template <unsigned threads> ON_DEVICE tally add_up_block(tally own) {
    constexpr unsigned warps = threads / WARP_THREADS;
    __shared__ tally of_warps[warps];
    own = add_up_warp(own);
    if (threadIdx.x % WARP_THREADS == 0) of_warps[threadIdx.x / WARP_THREADS] = own;
    __syncthreads();
    if (threadIdx.x >= WARP_THREADS) return own;
    return add_up_warp(threadIdx.x < warps ? of_warps[threadIdx.x] : tally{});
}

template <transform_op op> ON_DEVICE void transform(const transform_launch &launch) {
    double operand = 0;
    if (!resolve(launch.operand, &operand)) return;
    tally total = transform_thread<op>(launch, operand, here());
    if (!launch.tallies) return;
    total = add_up_block<BLOCK_THREADS>(total);
    if (threadIdx.x == 0) keep_tally(launch, blockIdx.x, total);
}

} // namespace

// As a grid constant, the table is indexed where it lies and is not copied to each thread.
#define KERNEL(name, Launch, threads)                                                              \
    extern "C" __global__ __launch_bounds__(threads) void ddp_##name(                              \
        const __grid_constant__ Launch launch)

KERNEL(measure, transform_launch, BLOCK_THREADS) { transform<TRANSFORM_MEASURE>(launch); }
KERNEL(scale, transform_launch, BLOCK_THREADS) { transform<TRANSFORM_SCALE>(launch); }
KERNEL(add, transform_launch, BLOCK_THREADS) { transform<TRANSFORM_ADD>(launch); }
KERNEL(clamp, transform_launch, BLOCK_THREADS) { transform<TRANSFORM_CLAMP>(launch); }
KERNEL(move, segment_table, BLOCK_THREADS) { move_thread(launch, here()); }
KERNEL(compress, compress_launch, BLOCK_THREADS) { compress_thread(launch, here()); }
KERNEL(combine, combine_launch, 1) { combine_thread(launch); }
KERNEL(count_step, scaler_launch, 1) { count_step_thread(launch); }

KERNEL(finish, finish_launch, FINISH_THREADS) {
    tally total = add_up_block<FINISH_THREADS>(finish_thread(launch, threadIdx.x));
    if (threadIdx.x == 0) publish(launch, total);
}

} // namespace ddp
