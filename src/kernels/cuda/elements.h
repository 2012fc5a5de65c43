// The formats of elements, and packs of them. Compiled for devices and, for tests, for the host.
#pragma once

#include <cstring>

#include "kernels/cuda/launch.h"

#ifdef __CUDACC__
#define ON_DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define DO_NOT_UNROLL _Pragma("unroll 1")
#else
#include "kernels/cpu/float_bits.h"
#define ON_DEVICE inline
#define UNROLL
#define DO_NOT_UNROLL
#endif

namespace ddp {

template <typename To, typename From> ON_DEVICE To bits_as(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Each format widens its Bits to the Number that it computes in, and rounds back. The 16-bit ones
// use the device's instructions, and on the host the CPU reference's code.

struct Float64 {
    using Bits = uint64_t;
    using Number = double;
    static constexpr Bits nan = 0x7ff8000000000000;
    static ON_DEVICE Number widen(Bits bits) { return bits_as<Number>(bits); }
    static ON_DEVICE Bits round(Number value) { return bits_as<Bits>(value); }
};

struct Float32 {
    using Bits = uint32_t;
    using Number = float;
    static constexpr Bits nan = 0x7fc00000;
    static ON_DEVICE Number widen(Bits bits) { return bits_as<Number>(bits); }
    static ON_DEVICE Bits round(Number value) { return bits_as<Bits>(value); }
};

struct Float16 {
    using Bits = uint16_t;
    using Number = float;
    static constexpr Bits nan = 0x7e00;
#ifdef __CUDACC__
    static ON_DEVICE Number widen(Bits bits) {
        Number value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
    static ON_DEVICE Bits round(Number value) {
        Bits bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
    }
#else
    static Number widen(Bits bits) { return float16_widen(bits); }
    static Bits round(Number value) { return float16_round(value); }
#endif
};

struct Bfloat16 {
    using Bits = uint16_t;
    using Number = float;
    static constexpr Bits nan = 0x7fc0;
    static ON_DEVICE Number widen(Bits bits) { return bits_as<Number>(uint32_t{bits} << 16); }
#ifdef __CUDACC__
    static ON_DEVICE Bits round(Number value) {
        Bits bits;
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
    }
#else
    static Bits round(Number value) { return bfloat16_round(value); }
#endif
};

template <typename Format> ON_DEVICE typename Format::Bits encode(typename Format::Number value) {
    typename Format::Bits rounded = Format::round(value);
    return isnan(value) ? Format::nan : rounded;
}

// Neighbouring elements that one instruction can move. Held as words, or the compiler would give
// each 16-bit element a register.
template <typename Bits, int count> struct alignas(sizeof(Bits) * count) Pack {
    uint32_t words[sizeof(Bits) * count / 4];

    ON_DEVICE Bits get(int at) const {
        if constexpr (sizeof(Bits) == 8) return Bits{words[2 * at + 1]} << 32 | words[2 * at];
        if constexpr (sizeof(Bits) == 4) return words[at];
        if constexpr (sizeof(Bits) == 2) return static_cast<Bits>(words[at / 2] >> (at % 2 * 16));
    }

    // In rising order of `at`.
    ON_DEVICE void put(int at, Bits bits) {
        if constexpr (sizeof(Bits) == 8) {
            words[2 * at] = static_cast<uint32_t>(bits);
            words[2 * at + 1] = static_cast<uint32_t>(bits >> 32);
        } else if constexpr (sizeof(Bits) == 4) {
            words[at] = bits;
        } else {
            words[at / 2] = at % 2 ? words[at / 2] | uint32_t{bits} << 16 : bits;
        }
    }

    static ON_DEVICE bool fits(const void *data) {
        return reinterpret_cast<uintptr_t>(data) % sizeof(Pack) == 0;
    }

    template <bool is_aligned> ON_DEVICE void load(const Bits *from) {
        if constexpr (is_aligned) {
            *this = *reinterpret_cast<const Pack *>(from);
        } else {
            UNROLL
            for (int at = 0; at < count; at++) put(at, from[at]);
        }
    }

    ON_DEVICE void store(Bits *to, bool is_aligned) const {
        if (is_aligned) {
            *reinterpret_cast<Pack *>(to) = *this;
        } else {
            UNROLL
            for (int at = 0; at < count; at++) to[at] = get(at);
        }
    }
};

// What one thread loads of a tile, all before it computes, so that the loads overlap. A buffer that
// is not aligned is loaded by elements, but into the same threads, and so has the same sums.
template <typename Bits, int count> struct Share {
    using OnePack = Pack<Bits, count>;
    static constexpr unsigned tile_elements = BLOCK_THREADS * PACKS_PER_THREAD * count;
    OnePack packs[PACKS_PER_THREAD] = {}; // if unset, they would hold registers from tile to tile

    static ON_DEVICE unsigned start_of(int pack, unsigned thread) {
        return (pack * BLOCK_THREADS + thread) * count;
    }

    static ON_DEVICE bool is_whole(int pack, unsigned thread, unsigned elements) {
        return start_of(pack, thread) + count <= elements;
    }

    template <bool is_aligned>
    ON_DEVICE void load_as(const Bits *tile, unsigned elements, unsigned thread) {
        UNROLL
        for (int pack = 0; pack < PACKS_PER_THREAD; pack++) {
            if (is_whole(pack, thread, elements))
                packs[pack].template load<is_aligned>(tile + start_of(pack, thread));
        }
    }

    ON_DEVICE void load(const Bits *tile, unsigned elements, unsigned thread) {
        if (OnePack::fits(tile)) {
            load_as<true>(tile, elements, thread);
        } else {
            load_as<false>(tile, elements, thread);
        }
    }

    // The elements after the last whole pack go to a thread each. `elements` or more for none.
    static ON_DEVICE unsigned leftover(unsigned elements, unsigned thread) {
        return elements / count * count + thread;
    }
};

} // namespace ddp
