#include <string>

// DeepSpeed's own source, from its package. As one file, PyTorch's headers are compiled once.
#include <shm.cpp>

extern "C" {
#include "deepspeed_shim.h"
}

static torch::Tensor chosen;

void deepspeed_open(int ranks, int rank, const char *job) {
    std::string address = job, port = "0";
    shm_initialize(ranks, rank, address.data(), port.data());
}

void deepspeed_choose(void *data, size_t count, bool is_bfloat16) {
    chosen = at::from_blob(data, {static_cast<int64_t>(count)},
                           is_bfloat16 ? at::kBFloat16 : at::kFloat);
}

void deepspeed_allreduce(void) {
    all_reduce_outer_loop(chosen, chosen.numel(), static_cast<int>(chosen.nbytes()));
}
