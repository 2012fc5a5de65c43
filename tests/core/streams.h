// Seeded sequences of elements, one for each rank, and the oracle for their reduction with any op
// over any hosts. They repeat after a prime number of elements, which makes megabytes cheap to
// check.
#ifndef DDP_TESTS_CORE_STREAMS_H
#define DDP_TESTS_CORE_STREAMS_H

#include <vector>

#include "ddp_abi.h"

struct Stream {
    static constexpr size_t period = 509;

    ddp_dtype dtype;
    ddp_op op;
    uint64_t seed;

    void fill(unsigned char *data, size_t count, int rank) const;

    // Both give the index of the first element that is wrong, or count.
    size_t check_copy(const unsigned char *data, size_t count, int rank) const;
    size_t check_reduction(const unsigned char *data, size_t count,
                           const std::vector<int> &host_of_rank) const;
};

#endif
