// What the double's kernels do: they pass data between the ranks as files.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "engine/nccl/nccl_api.h"

namespace nccl_double {

enum Kind { ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, SEND, RECEIVE };

struct Operation {
    Kind kind;
    const void *in;
    void *out;
    size_t count;
    nccl_dtype dtype;
    nccl_op op;
    int peer;         // or the root
    std::string name; // the same on the ranks that it pairs up on
};

struct Team {
    std::string folder;
    int rank = 0, size = 0;
    std::atomic<bool> is_aborted = false;

    void publish(const std::string &name, const std::string &content = "") const;
    // False once it is aborted.
    bool await(const std::string &name, std::string *content = nullptr) const;
    bool meet(const std::string &name) const;
    void run(const std::vector<Operation> &group) const;
};

extern std::atomic<int> breakage;

void nap();

} // namespace nccl_double
