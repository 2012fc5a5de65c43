// What each thread of each kernel does. Compiled for devices and, for tests, for the host.
#pragma once

#include "kernels/cuda/elements.h"
#include "kernels/transform.h"

namespace ddp {

struct Place {
    unsigned thread, block, blocks;
};

ON_DEVICE unsigned at_most(size_t count, unsigned most) {
    return count < most ? static_cast<unsigned>(count) : most;
}

// For words of pinned memory that the host uses at the same time.

ON_DEVICE bool read_flag(const uint32_t *flag) {
#ifdef __CUDACC__
    return *static_cast<const volatile uint32_t *>(flag);
#else
    return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
#endif
}

ON_DEVICE void raise_flag(uint32_t *flag) {
#ifdef __CUDACC__
    __threadfence_system();
    *static_cast<volatile uint32_t *>(flag) = 1;
#else
    __atomic_store_n(flag, 1, __ATOMIC_RELEASE);
#endif
}

// ---- Statistics

constexpr uint64_t infinity_bits = 0x7ff0000000000000;

ON_DEVICE tally sum_of(tally one, tally other) {
    return {one.squares + other.squares, one.peak > other.peak ? one.peak : other.peak};
}

// Magnitudes are compared as bits, which puts infinities and NaN above all numbers.
template <typename Number> struct Meter;

template <> struct Meter<float> {
    double squares;
    uint32_t peak = 0;

    ON_DEVICE void record(float value) {
        double wide = value;
#ifdef __CUDACC__
        squares = fma(wide, wide, squares); // the same bits, since the square is exact
#else
        squares += wide * wide;
#endif
        uint32_t magnitude = bits_as<uint32_t>(value) & INT32_MAX;
        peak = magnitude > peak ? magnitude : peak;
    }

    ON_DEVICE uint64_t wide_peak() const {
        return peak >= 0x7f800000 ? infinity_bits : bits_as<uint64_t>(double{bits_as<float>(peak)});
    }
};

template <> struct Meter<double> {
    double squares;
    uint64_t peak = 0;

    ON_DEVICE void record(double value) {
        squares += value * value;
        uint64_t magnitude = bits_as<uint64_t>(value) & INT64_MAX;
        peak = magnitude > peak ? magnitude : peak;
    }

    ON_DEVICE uint64_t wide_peak() const { return peak; }
};

ON_DEVICE ddp_device_statistics not_finite_in(int32_t tensor) {
    const auto infinity = bits_as<double>(infinity_bits);
    return {infinity, infinity, 1, tensor};
}

// ---- Transforms

// False if the pass is to do nothing.
ON_DEVICE bool resolve(const pass_operand &operand, double *value) {
    *value = operand.value;
    if (const ddp_device_statistics *guard = operand.guard) {
        if (guard->not_finite != 0) return false;
        if (operand.clip && !rule_clip(operand.clip, guard->sum_of_squares, guard->max_abs, value))
            return false;
        if (operand.clip && operand.clip != DDP_CLIP_VALUE) return true;
    }
    if (operand.multiplier) *value *= *operand.multiplier;
    if (operand.divisor) *value /= *operand.divisor;
    return true;
}

template <transform_op op, typename In, typename Out, typename Number>
ON_DEVICE typename Out::Bits transformed(typename In::Bits in, typename Out::Bits before,
                                         Number operand) {
    Number value = In::widen(in);
    if constexpr (op == TRANSFORM_MEASURE) return in;
    if constexpr (op == TRANSFORM_SCALE) return encode<Out>(operand * value);
    if constexpr (op == TRANSFORM_ADD) return encode<Out>(Out::widen(before) + operand * value);
    if constexpr (op == TRANSFORM_CLAMP) {
        if (value > operand) return encode<Out>(operand);
        return encode<Out>(value < -operand ? -operand : value);
    }
}

// The last that starts at or before the tile, which is never an empty one.
ON_DEVICE unsigned segment_of(const segment_table &table, unsigned tile) {
    unsigned found = 0;
    for (unsigned after = table.count; after - found > 1;) {
        unsigned middle = (found + after) / 2;
        if (table.first_tiles[middle] <= tile) {
            found = middle;
        } else {
            after = middle;
        }
    }
    return found;
}

struct Tile {
    const void *in;
    void *out;
    size_t count;            // of the whole segment
    unsigned index, segment; // in its segment, and in the pass
    unsigned thread;
    double operand;
};

template <transform_op op, typename In, typename Out>
ON_DEVICE void transform_tile(const Tile &tile, tally &total) {
    using InBits = typename In::Bits;
    using OutBits = typename Out::Bits;
    using Number = typename Out::Number;
    constexpr int count =
        PACK_BYTES / (sizeof(InBits) > sizeof(OutBits) ? sizeof(InBits) : sizeof(OutBits));
    using Results = Share<OutBits, count>;

    const size_t first = size_t{tile.index} * Results::tile_elements;
    const unsigned elements = at_most(tile.count - first, Results::tile_elements);
    const InBits *in = static_cast<const InBits *>(tile.in) + first;
    OutBits *out = static_cast<OutBits *>(tile.out) + first;
    const auto operand = static_cast<Number>(tile.operand);

    Share<InBits, count> values;
    Results before;
    values.load(in, elements, tile.thread);
    if constexpr (op == TRANSFORM_ADD) before.load(out, elements, tile.thread);

    Meter<Number> meter{total.squares};
    UNROLL
    for (int pack = 0; pack < PACKS_PER_THREAD; pack++) {
        if (!Results::is_whole(pack, tile.thread, elements)) continue;
        typename Results::OnePack result;
        UNROLL
        for (int at = 0; at < count; at++) {
            OutBits old = op == TRANSFORM_ADD ? before.packs[pack].get(at) : 0;
            OutBits bits = transformed<op, In, Out>(values.packs[pack].get(at), old, operand);
            meter.record(Out::widen(bits));
            result.put(at, bits);
        }
        if constexpr (op != TRANSFORM_MEASURE)
            result.store(out + Results::start_of(pack, tile.thread), result.fits(out));
    }
    if (unsigned at = Results::leftover(elements, tile.thread); at < elements) {
        OutBits bits = transformed<op, In, Out>(in[at], op == TRANSFORM_ADD ? out[at] : 0, operand);
        meter.record(Out::widen(bits));
        if constexpr (op != TRANSFORM_MEASURE) out[at] = bits;
    }
    uint64_t peak = meter.wide_peak();
    if (peak >= infinity_bits) peak = ~uint64_t{tile.segment};
    total = {meter.squares, peak > total.peak ? peak : total.peak};
}

template <transform_op op, typename Out>
ON_DEVICE void transform_tile_from(ddp_dtype in, const Tile &tile, tally &total) {
    if constexpr (op == TRANSFORM_MEASURE || op == TRANSFORM_CLAMP) {
        transform_tile<op, Out, Out>(tile, total);
    } else if (in == DDP_FLOAT32) {
        transform_tile<op, Float32, Out>(tile, total);
    } else if (in == DDP_FLOAT16) {
        transform_tile<op, Float16, Out>(tile, total);
    } else {
        transform_tile<op, Bfloat16, Out>(tile, total);
    }
}

template <transform_op op>
ON_DEVICE tally transform_thread(const transform_launch &launch, double operand, Place place) {
    const segment_table &table = launch.table;
    tally total = {};
    for (unsigned index = place.block; index < table.tiles; index += place.blocks) {
        const unsigned segment = segment_of(table, index);
        const auto &entry = table.entries[segment];
        const Tile tile = {entry.in,
                           entry.out,
                           entry.count,
                           index - table.first_tiles[segment],
                           launch.first_segment + segment,
                           place.thread,
                           operand};
        const ddp_dtype in = table.in_dtypes[segment];
        const ddp_dtype out = table.out_dtypes[segment];
        if (out == DDP_FLOAT32) {
            transform_tile_from<op, Float32>(in, tile, total);
        } else if (out == DDP_FLOAT16) {
            transform_tile_from<op, Float16>(in, tile, total);
        } else if (out == DDP_BFLOAT16) {
            transform_tile_from<op, Bfloat16>(in, tile, total);
        } else {
            transform_tile<op, Float64, Float64>(tile, total);
        }
    }
    return total;
}

ON_DEVICE void keep_tally(const transform_launch &launch, unsigned block, tally total) {
    tally &kept = launch.tallies[block];
    kept = block < launch.begun_tallies ? sum_of(kept, total) : total;
}

ON_DEVICE tally finish_thread(const finish_launch &launch, unsigned thread) {
    tally total = {};
    UNROLL
    for (unsigned round = 0; round < MOST_BLOCKS / FINISH_THREADS; round++) {
        unsigned at = round * FINISH_THREADS + thread;
        total = sum_of(total, at < launch.count ? launch.tallies[at] : tally{});
    }
    return total;
}

// For one thread, so the statistics may also be the pass's guard.
ON_DEVICE void publish(const finish_launch &launch, tally total) {
    double operand = 0;
    if (!resolve(launch.operand, &operand)) return;
    if (total.peak >= infinity_bits) {
        *launch.statistics = not_finite_in(static_cast<int32_t>(~total.peak));
        return;
    }
    ddp_device_statistics found = {total.squares, bits_as<double>(total.peak), 0, -1};
    if (launch.divisor) {
        const double divisor = *launch.divisor;
        found.sum_of_squares = found.sum_of_squares / divisor / divisor;
        found.max_abs /= divisor;
    }
    *launch.statistics = found;
}

ON_DEVICE void combine_thread(const combine_launch &launch) {
    ddp_device_statistics total = {0, 0, 0, -1};
    bool not_finite = launch.spoiled && read_flag(launch.spoiled);
    for (size_t i = 0; i < launch.count; i++) {
        const ddp_device_statistics part = launch.parts[i];
        not_finite |= part.not_finite != 0;
        total.sum_of_squares += part.sum_of_squares;
        if (part.max_abs > total.max_abs) total.max_abs = part.max_abs;
    }
    *launch.total = not_finite ? not_finite_in(-1) : total;
}

// ---- Moves

template <typename Unit>
ON_DEVICE void move_tile(const char *in, char *out, unsigned bytes, unsigned thread) {
    const unsigned units = bytes / sizeof(Unit);
    DO_NOT_UNROLL
    for (unsigned first = thread; first < units; first += PACKS_PER_THREAD * BLOCK_THREADS) {
        Unit held[PACKS_PER_THREAD] = {};
        UNROLL
        for (unsigned i = 0; i < PACKS_PER_THREAD; i++) {
            unsigned at = first + i * BLOCK_THREADS;
            if (at < units) held[i] = reinterpret_cast<const Unit *>(in)[at];
        }
        UNROLL
        for (unsigned i = 0; i < PACKS_PER_THREAD; i++) {
            unsigned at = first + i * BLOCK_THREADS;
            if (at < units) reinterpret_cast<Unit *>(out)[at] = held[i];
        }
    }
    if (size_t at = units * sizeof(Unit) + thread; at < bytes) out[at] = in[at];
}

ON_DEVICE void move_thread(const segment_table &table, Place place) {
    for (unsigned index = place.block; index < table.tiles; index += place.blocks) {
        const unsigned segment = segment_of(table, index);
        const auto &entry = table.entries[segment];
        const size_t first = size_t{index - table.first_tiles[segment]} * TILE_BYTES;
        const char *in = static_cast<const char *>(entry.in) + first;
        char *out = static_cast<char *>(entry.out) + first;
        const unsigned bytes = at_most(entry.count - first, TILE_BYTES);
        const uintptr_t both = reinterpret_cast<uintptr_t>(in) | reinterpret_cast<uintptr_t>(out);
        if (both % PACK_BYTES == 0) {
            move_tile<Pack<uint32_t, 4>>(in, out, bytes, place.thread);
        } else if (both % 4 == 0) {
            move_tile<uint32_t>(in, out, bytes, place.thread);
        } else if (both % 2 == 0) {
            move_tile<uint16_t>(in, out, bytes, place.thread);
        } else {
            move_tile<uint8_t>(in, out, bytes, place.thread);
        }
    }
}

// ---- Compression

struct Compressor {
    float factor, wire_scale, reciprocal;
    bool has_residual;

    // The steps and roundings of engine/p2p/compression.c. Replaces the residual with the next.
    template <typename Wire> ON_DEVICE uint16_t compress(uint32_t in, uint16_t &residual) const {
        float exact = factor * Float32::widen(in);
        if (has_residual) exact += Bfloat16::widen(residual);
        uint16_t wire = encode<Wire>(wire_scale * exact);
        residual = encode<Bfloat16>(exact + -reciprocal * Wire::widen(wire));
        return wire;
    }
};

template <typename Wire>
ON_DEVICE void compress_tile(const compress_launch &launch, const Compressor &how, size_t first,
                             unsigned thread) {
    using Halves = Share<uint16_t, 4>;
    const unsigned elements = at_most(launch.count - first, Halves::tile_elements);
    const uint32_t *in = reinterpret_cast<const uint32_t *>(launch.in) + first;
    uint16_t *wire = static_cast<uint16_t *>(launch.wire) + first;
    const size_t first_residual = how.has_residual ? first : 0;
    const uint16_t *residual = static_cast<const uint16_t *>(launch.residual) + first_residual;
    uint16_t *next = static_cast<uint16_t *>(launch.next_residual) + first_residual;

    Share<uint32_t, 4> values;
    Halves residuals;
    values.load(in, elements, thread);
    if (how.has_residual) residuals.load(residual, elements, thread);
    UNROLL
    for (int pack = 0; pack < PACKS_PER_THREAD; pack++) {
        if (!Halves::is_whole(pack, thread, elements)) continue;
        Halves::OnePack rounded;
        Halves::OnePack lost;
        UNROLL
        for (int at = 0; at < 4; at++) {
            uint16_t carried = residuals.packs[pack].get(at);
            rounded.put(at, how.compress<Wire>(values.packs[pack].get(at), carried));
            lost.put(at, carried);
        }
        const unsigned start = Halves::start_of(pack, thread);
        rounded.store(wire + start, rounded.fits(wire));
        if (how.has_residual) lost.store(next + start, lost.fits(next));
    }
    if (unsigned at = Halves::leftover(elements, thread); at < elements) {
        uint16_t carried = how.has_residual ? residual[at] : 0;
        wire[at] = how.compress<Wire>(in[at], carried);
        if (how.has_residual) next[at] = carried;
    }
}

ON_DEVICE void compress_thread(const compress_launch &launch, Place place) {
    constexpr size_t tile_elements = TILE_BYTES / sizeof(float);
    const float scale = launch.scale ? *launch.scale : 1;
    const float wire_scale = launch.dtype == DDP_FLOAT16 ? scale : 1;
    const Compressor how = {static_cast<float>(launch.factor / scale), wire_scale, 1 / wire_scale,
                            launch.residual != nullptr};
    for (size_t first = place.block * tile_elements; first < launch.count;
         first += place.blocks * tile_elements) {
        if (launch.dtype == DDP_FLOAT16) {
            compress_tile<Float16>(launch, how, first, place.thread);
        } else {
            compress_tile<Bfloat16>(launch, how, first, place.thread);
        }
    }
}

// ---- The loss scaler

ON_DEVICE void count_step_thread(const scaler_launch &launch) {
    scaler_record *record = launch.record;
    scaler_values values = record->values;
    const bool is_stuck = !rule_count_step(&values, launch.statistics->not_finite != 0);
    record->values = values;
    *launch.scale = static_cast<float>(values.scale);
    if (!is_stuck || read_flag(&record->is_stuck)) return;
    record->stuck_values = values;
    raise_flag(&record->is_stuck);
}

} // namespace ddp
