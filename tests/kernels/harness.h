// Makes problems, and runs them through the kernels in guarded buffers.
#ifndef DDP_TESTS_KERNELS_HARNESS_H
#define DDP_TESTS_KERNELS_HARNESS_H

#include <random>
#include <string>

#include "kernels/oracle.h"

extern "C" {
#include "kernels/reduce.h"
}

using Random = std::mt19937_64;

// Every set that this CPU runs, the scalar one first.
std::vector<const kernel_set *> runnable_sets();

// Half of all problems hold special values: NaNs, infinities, zeros, subnormals and extremes.
Problem random_problem(Random &random, const Format &format, ddp_op op, size_t source_count,
                       size_t count);
Elements ordinary_values(Random &random, const Format &format, size_t count);

// Where the buffers lie. The seed picks their alignments, and which sources are also targets.
struct Placement {
    size_t target_count = 1;
    uint64_t seed = 0;
};

struct Outcome {
    Elements result;
    reduce_stats stats;
};

// Fails the test if the targets differ, or if any byte outside them changes.
Outcome reduce(const kernel_set *kernels, const Problem &problem, Placement placement = {},
               reduce_stats earlier = {});

// Empty if there is none.
std::string first_difference(const Elements &actual, const Elements &expected);

#endif
