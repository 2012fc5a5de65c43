#include "faults/workload.h"

#include "core/oracle.h"
#include "core/trial.h"

namespace {

using Maker = std::function<ddp_status(const Workload::Calls &)>;

constexpr size_t tensor_counts[] = {10, 3000, 100000};

ddp_status run_collective(ddp_comm *comm, uint64_t seed, const Maker &make) {
    Trial trial(comm, any_plan(2 << 20, ddp_comm_size(comm), seed));
    const ddp_status status = make([&] { return trial.submit(); });
    try {
        if (status == DDP_OK) trial.check();
    } catch (const std::runtime_error &error) {
        throw Workload::WrongResult(error.what());
    }
    return status;
}

// Each rank sends to the one a seeded distance ahead.
ddp_status run_messages(ddp_comm *comm, uint64_t seed, const Maker &make) {
    const int rank = ddp_comm_rank(comm);
    const int size = ddp_comm_size(comm);
    const int distance = 1 + static_cast<int>(seed % (size - 1));
    const int from = (rank + size - distance) % size;
    const Bytes sent = pattern(seed + rank, size_t{1} << (seed >> 8) % 22);
    Bytes got(sent.size());
    ddp_status received = DDP_PENDING;
    const ddp_status status = make([&] {
        ddp_work *work = nullptr;
        const ddp_status submitted = send_bytes(comm, sent, (rank + distance) % size, 0, &work);
        if (submitted != DDP_OK) return submitted;
        received = recv_bytes(comm, got, from, 0);
        const ddp_status of_send = wait_and_release(work);
        return received == DDP_OK ? of_send : received;
    });
    if (received == DDP_OK && got != pattern(seed + from, got.size())) {
        throw Workload::WrongResult("a message is wrong");
    }
    return status;
}

ddp_status run_step(ddp_comm *comm, const Set &set, uint64_t seed, const Maker &make) {
    const int size = ddp_comm_size(comm);
    const auto base = static_cast<float>(seed % 1000);
    // With these weights, which add up to a power of two, the mean is exact.
    const int weight = ddp_comm_rank(comm) == 0 ? 9 - size : 1;
    for (int i = 0; i < 3; i++) {
        std::fill_n(set.data(i), tensor_counts[i],
                    base + static_cast<float>(i + ddp_comm_rank(comm)));
    }
    const ddp_status status = make([&] {
        ddp_status latest = ddp_buckets_begin(set, weight, weight, 1);
        for (int i = 2; i >= 0 && latest == DDP_OK; i--) latest = ddp_buckets_ready(set, i);
        return latest == DDP_OK ? ddp_buckets_finish(set, nullptr) : latest;
    });
    for (int i = 0; i < 3 && status == DDP_OK; i++) {
        if (set.holds(i, base + static_cast<float>(i) + static_cast<float>(size * (size - 1)) / 16))
            continue;
        throw Workload::WrongResult("a gradient is wrong");
    }
    return status;
}

} // namespace

Workload::Workload(ddp_comm *comm, uint64_t seed)
    : comm_(comm), seed_(seed), set_(comm, {std::begin(tensor_counts), std::end(tensor_counts)}) {}

ddp_status Workload::run(uint64_t number, const Maker &make) {
    const uint64_t seed = oracle::random_bits(seed_, 1, number) >> 8;
    switch (oracle::random_bits(seed_, 2, number) % 6) {
    case 0:
        return run_messages(comm_, seed, make);
    case 1:
        return run_step(comm_, set_, seed, make);
    default:
        return run_collective(comm_, seed, make);
    }
}
