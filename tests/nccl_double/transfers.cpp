#include "transfers.h"

#include <cstring>
#include <fstream>
#include <sstream>
#include <thread>

#include "cuda_double.h"

extern "C" {
#include "base/dtype.h"
#include "kernels/reduce.h"
}

namespace nccl_double {

std::atomic<int> breakage;

void nap() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

namespace {

// By the numbers of nccl.h, which the tests hold nccl_api.h to.
ddp_dtype dtype_of(const Operation &operation) {
    const ddp_dtype types[] = {DDP_INT8, DDP_UINT8,   DDP_INT32,   0,           DDP_INT64,
                               0,        DDP_FLOAT16, DDP_FLOAT32, DDP_FLOAT64, DDP_BFLOAT16};
    return types[operation.dtype];
}

size_t block_bytes(const Operation &operation) {
    return operation.count * dtype_size(dtype_of(operation));
}

char *view(const void *data, size_t bytes) {
    void *found = cuda_double_host_view(data, bytes);
    if (!found) std::abort();
    return static_cast<char *>(found);
}

// Holds all that the ranks must agree on, so that calls that differ never find each other.
std::string file_of(const Operation &operation, int from) {
    std::ostringstream name;
    name << operation.name << '.' << from << '.' << block_bytes(operation);
    if (operation.kind < SEND)
        name << '.' << operation.kind << '.' << operation.op << '.' << operation.peer;
    return name.str();
}

void reduce(const Operation &operation, const std::vector<std::string> &inputs, size_t offset) {
    const ddp_op ops[] = {DDP_SUM, DDP_PROD, DDP_MAX, DDP_MIN, DDP_AVG};
    std::vector<const void *> sources;
    sources.reserve(inputs.size());
    for (const std::string &input : inputs) sources.push_back(input.data() + offset);
    void *target = view(operation.out, block_bytes(operation));
    reduce_task task{};
    task.dtype = dtype_of(operation);
    task.op = ops[operation.op];
    task.count = operation.count;
    task.source_count = static_cast<int>(sources.size());
    task.target_count = 1;
    task.sources = sources.data();
    task.targets = &target;
    const kernel_set *kernels = nullptr;
    kernels_select("scalar", &kernels);
    kernels_reduce(kernels, &task);
}

void offer(const Team &team, const Operation &operation) {
    size_t bytes = block_bytes(operation) * (operation.kind == REDUCE_SCATTER ? team.size : 1);
    if (operation.kind == BROADCAST && team.rank != operation.peer) bytes = 0;
    team.publish(file_of(operation, team.rank), {bytes ? view(operation.in, bytes) : "", bytes});
}

void complete_collective(const Team &team, const Operation &operation) {
    const size_t bytes = block_bytes(operation);
    std::vector<std::string> inputs(team.size);
    for (int from = 0; from < team.size; from++) {
        if (!team.await(file_of(operation, from), &inputs[from])) return;
    }
    if (operation.kind == BROADCAST) {
        std::memcpy(view(operation.out, bytes), inputs[operation.peer].data(), bytes);
    } else if (operation.kind == ALLGATHER) {
        char *out = view(operation.out, bytes * team.size);
        for (int from = 0; from < team.size; from++)
            std::memcpy(out + from * bytes, inputs[from].data(), bytes);
    } else if (operation.kind != REDUCE || team.rank == operation.peer) {
        reduce(operation, inputs, operation.kind == REDUCE_SCATTER ? team.rank * bytes : 0);
    }
}

void receive(const Team &team, const Operation &operation) {
    std::string content;
    if (!team.await(file_of(operation, operation.peer), &content)) return;
    std::memcpy(view(operation.out, content.size()), content.data(), content.size());
    team.publish(operation.name + ".taken");
}

} // namespace

void Team::publish(const std::string &name, const std::string &content) const {
    const std::string path = folder + "/" + name;
    std::ofstream(path + ".part", std::ios::binary) << content;
    std::rename((path + ".part").c_str(), path.c_str());
}

bool Team::await(const std::string &name, std::string *content) const {
    for (; !is_aborted; nap()) {
        const std::ifstream file(folder + "/" + name, std::ios::binary);
        if (!file || breakage) continue;
        std::ostringstream all;
        all << file.rdbuf();
        if (content) *content = all.str();
        return true;
    }
    return false;
}

bool Team::meet(const std::string &name) const {
    publish(name + std::to_string(rank));
    for (int other = 0; other < size; other++) {
        if (!await(name + std::to_string(other))) return false;
    }
    return true;
}

void Team::run(const std::vector<Operation> &group) const {
    for (const Operation &each : group) {
        if (each.kind != RECEIVE && !is_aborted && !breakage) offer(*this, each);
    }
    for (const Operation &each : group) {
        if (each.kind == RECEIVE) receive(*this, each);
    }
    for (const Operation &each : group) {
        if (each.kind < SEND) complete_collective(*this, each);
        if (each.kind == SEND) await(each.name + ".taken");
    }
}

} // namespace nccl_double
