// One call of any collective with seeded arguments, and the check of all that it may have touched.
//
// The ranks agree on the plan and on the counts that follow from it. Each chooses for itself its
// buffers' alignment and kind of memory, whether to work in place, its offsets, and whether to pass
// null for what it does not need.
#ifndef DDP_TESTS_CORE_TRIAL_H
#define DDP_TESTS_CORE_TRIAL_H

#include <memory>

#include "core/layouts.h"
#include "core/streams.h"

enum Kind {
    ALLREDUCE,
    REDUCE,
    REDUCE_SCATTER,
    REDUCE_SCATTERV,
    BROADCAST,
    ALLGATHER,
    ALLGATHERV,
    GATHER,
    GATHERV,
    SCATTER,
    SCATTERV,
    ALLTOALL,
    ALLTOALLV,
    BARRIER,
    KIND_COUNT
};

const char *kind_name(Kind kind);
inline bool reduces(Kind kind) { return kind <= REDUCE_SCATTERV; }

struct Plan {
    Kind kind;
    size_t count; // for variable counts, the most that a block has
    ddp_dtype dtype = DDP_FLOAT32;
    ddp_op op = DDP_SUM;
    int root = 0;
    uint64_t seed = 0;
};

// A seeded dtype, op and root, and blocks of between half of `bytes` and `bytes`.
Plan random_plan(Kind kind, size_t bytes, int ranks, uint64_t seed);

// The same with a seeded kind, and a seeded power of two up to `largest` as the bytes.
Plan any_plan(size_t largest, int ranks, uint64_t seed);

class Trial {
  public:
    // Another variation makes other local choices for the same values.
    Trial(ddp_comm *comm, const Plan &plan, uint64_t variation = 0);

    ddp_status submit(const ddp_call_options *options = nullptr, ddp_work **work = nullptr);

    // The same on a copy of the memory, to which `moved` leads from each address.
    ddp_status submit(const std::function<void *(void *)> &moved, const ddp_call_options *options,
                      ddp_work **work);
    struct Memory {
        unsigned char *start;
        size_t bytes;
        size_t padding; // before a copy, for its elements to be aligned
    };
    std::vector<Memory> memory();

    // After completion. Throws if the output is wrong, or if any other byte has changed.
    void check();

    // Submits, blocking or not as this rank chooses, and checks.
    void run();

    uint64_t digest_of_output() const;

  private:
    enum Shape { ABSENT, ONE_BLOCK, BLOCK_PER_RANK };

    // `in` or `out`.
    struct Side {
        Shape shape = ABSENT;
        std::vector<size_t> counts;
        std::vector<size_t> offsets;
        bool passes_offsets = false;
        size_t span = 0; // elements
        unsigned char *data = nullptr;
        // Null for a side that lies in the other one, or nowhere.
        std::unique_ptr<Buffer> memory;
        Bytes expected; // all of that memory, guards included

        const size_t *counts_argument() const { return counts.empty() ? nullptr : counts.data(); }
        const size_t *offsets_argument() const { return passes_offsets ? offsets.data() : nullptr; }
    };

    uint64_t choose(uint64_t choices);
    size_t count_between(int from, int to) const;
    Stream stream_for(int to) const;
    void lay_out(Side &side, Shape shape, bool is_input);
    void allocate(Side &side);
    void place_buffers();
    void check_block(size_t block);
    void check_untouched(Side &side, const char *name);
    [[noreturn]] void fail(const std::string &what) const;

    ddp_comm *comm_;
    Plan plan_;
    int rank_;
    int size_;
    size_t element_;
    uint64_t choice_seed_;
    size_t choices_made_ = 0;
    Side in_;
    Side out_;
};

// Trials that are pending together.
using Trials = std::vector<std::unique_ptr<Trial>>;

// Collective. One trial of each kind.
void run_every_kind(ddp_comm *comm, size_t bytes, uint64_t seed);

#endif
