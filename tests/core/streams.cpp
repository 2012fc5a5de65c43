#include "core/streams.h"

#include "core/oracle.h"

namespace {

constexpr size_t period = Stream::period;

uint64_t bits_of(const Stream &stream, int rank, size_t index) {
    const uint64_t bits = oracle::input_bits(stream.dtype, stream.seed, rank, index % period);
    if (stream.op < DDP_BIT_AND) return bits;
    // Even odds would make nearly every "and" of eight ranks 0, and every "or" 1.
    const uint64_t choice = oracle::random_bits(~stream.seed, rank, index % period);
    const bool mostly_true = index % period % 2;
    if (stream.op < DDP_LOGICAL_AND) return mostly_true ? bits | choice : bits & choice;
    if ((choice % 8 == 0) == mostly_true) return 0;
    return uint64_t{1} << bits % (8 * ddp_dtype_size(stream.dtype));
}

__int128 combine_integers(ddp_op op, __int128 a, __int128 b) {
    if (op == DDP_BIT_AND || op == DDP_LOGICAL_AND) return a & b;
    if (op == DDP_BIT_OR || op == DDP_LOGICAL_OR) return a | b;
    if (op == DDP_BIT_XOR || op == DDP_LOGICAL_XOR) return a ^ b;
    return op == DDP_PROD ? static_cast<int64_t>(a * b) : oracle::combine(op, a, b);
}

bool integer_is_right(const Stream &stream, uint64_t bits, size_t index, int ranks) {
    __int128 exact = 0;
    for (int rank = 0; rank < ranks; rank++) {
        __int128 term = oracle::to_integer(bits_of(stream, rank, index), stream.dtype);
        if (stream.op >= DDP_LOGICAL_AND) term = term != 0;
        exact = rank == 0 ? term : combine_integers(stream.op, exact, term);
    }
    if (stream.op == DDP_AVG) exact /= ranks;
    return oracle::to_integer(bits, stream.dtype) ==
           oracle::to_integer(static_cast<uint64_t>(exact), stream.dtype);
}

bool float_is_right(const Stream &stream, uint64_t bits, size_t index,
                    const std::vector<int> &host_of_rank) {
    const auto [dtype, op, seed] = stream;
    const int ranks = static_cast<int>(host_of_rank.size());
    const int hosts = 1 + *std::max_element(host_of_rank.begin(), host_of_rank.end());
    double exact = 0;
    double host_sums[16] = {};
    for (int rank = 0; rank < ranks; rank++) {
        const double term = oracle::to_double(bits_of(stream, rank, index), dtype);
        exact = rank == 0 ? term : oracle::combine(op, exact, term);
        host_sums[host_of_rank[rank]] += term;
    }
    const double got = oracle::to_double(bits, dtype);
    if (op == DDP_MIN || op == DDP_MAX) return got == exact;

    // Roundings in the accumulator, one to the stored type, and one more for each host's part.
    const double accumulator = dtype == DDP_FLOAT64 ? 0x1p-52 : 0x1p-23;
    const double stored = std::ldexp(1.01, -oracle::format_of(dtype).fraction_bits - 1);
    double allowed = ranks * accumulator * (op == DDP_PROD ? std::abs(exact) : 2.0 * ranks);
    allowed += stored * std::abs(exact);
    if (hosts > 1 && ddp_dtype_size(dtype) == 2) {
        for (int host = 0; host < hosts; host++) {
            allowed += stored * std::abs(op == DDP_PROD ? exact : host_sums[host]);
        }
    }
    return std::abs(got * (op == DDP_AVG ? ranks : 1) - exact) <= allowed;
}

// Asks about the first period, and after it only about elements that differ from the last period's.
template <typename IsRight>
size_t first_wrong(const unsigned char *data, size_t count, ddp_dtype dtype, IsRight is_right) {
    const size_t size = ddp_dtype_size(dtype);
    for (size_t start = 0; start < count; start += period) {
        const size_t end = std::min(count, start + period);
        const unsigned char *part = data + start * size;
        if (start > 0 && std::memcmp(part, part - period * size, (end - start) * size) == 0) {
            continue;
        }
        for (size_t i = start; i < end; i++) {
            const uint64_t bits = oracle::bits_at(data, i, dtype);
            if (start > 0 && bits == oracle::bits_at(data, i - period, dtype)) continue;
            if (!is_right(bits, i)) return i;
        }
    }
    return count;
}

} // namespace

void Stream::fill(unsigned char *data, size_t count, int rank) const {
    const size_t size = ddp_dtype_size(dtype);
    for (size_t i = 0; i < std::min(count, period); i++) {
        const uint64_t bits = bits_of(*this, rank, i);
        std::memcpy(data + i * size, &bits, size);
    }
    for (size_t start = period; start < count; start += period) {
        std::memcpy(data + start * size, data, std::min(period, count - start) * size);
    }
}

size_t Stream::check_copy(const unsigned char *data, size_t count, int rank) const {
    const uint64_t mask = ~uint64_t{0} >> (64 - 8 * ddp_dtype_size(dtype));
    return first_wrong(data, count, dtype, [&](uint64_t bits, size_t index) {
        return bits == (bits_of(*this, rank, index) & mask);
    });
}

size_t Stream::check_reduction(const unsigned char *data, size_t count,
                               const std::vector<int> &host_of_rank) const {
    return first_wrong(data, count, dtype, [&](uint64_t bits, size_t index) {
        if (oracle::is_float(dtype)) return float_is_right(*this, bits, index, host_of_rank);
        return integer_is_right(*this, bits, index, static_cast<int>(host_of_rank.size()));
    });
}
