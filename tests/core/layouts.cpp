#include "core/layouts.h"

#include <unistd.h>

#include "core/oracle.h"

void OwnedComm::destroy() {
    EXPECT_EQ(ddp_comm_destroy(comm_), DDP_OK);
    comm_ = nullptr;
}

OwnedComm create() {
    ddp_comm *comm = nullptr;
    REQUIRE_OK(ddp_comm_create(nullptr, &comm));
    return OwnedComm(comm);
}

OwnedComm split(ddp_comm *comm, int colour, int key) {
    ddp_comm *derived = nullptr;
    REQUIRE_OK(ddp_comm_split(comm, colour, key, &derived));
    return OwnedComm(derived);
}

OwnedComm duplicate(ddp_comm *comm) { return split(comm, 0, 0); }

OwnedComm subset(ddp_comm *comm, const std::vector<int32_t> &ranks) {
    ddp_comm *derived = nullptr;
    REQUIRE_OK(ddp_comm_subset(comm, ranks.data(), static_cast<int32_t>(ranks.size()), &derived));
    return OwnedComm(derived);
}

void simulate_hosts(int host_ranks) {
    setenv("LIBDDP_HOST_RANKS", std::to_string(host_ranks).c_str(), 1);
    setenv("LIBDDP_INTERFACE", "lo", 1);
}

int ranks_in(const std::string &layout) {
    return static_cast<int>(std::min(layout.find('_'), layout.size()));
}

void run_layout(const std::string &layout, const std::function<void(OwnedComm &, int)> &body,
                const ProcessOptions &options) {
    const int size = ranks_in(layout);
    const std::string hosts = layout.substr(0, size);
    const auto earlier_on_host = [&](int rank) {
        return static_cast<int>(std::count(hosts.begin(), hosts.begin() + rank, hosts[rank]));
    };
    int host_ranks = 0;
    for (int rank = 0; rank < size; rank++) {
        host_ranks = std::max(host_ranks, earlier_on_host(rank) + 1);
    }

    ProcessOptions for_processes = options;
    for_processes.killed.clear();
    std::vector<int> rank_of_process;
    bool needs_split = false;
    for (int rank = 0; rank < size; rank++) {
        const int process = (hosts[rank] - 'a') * host_ranks + earlier_on_host(rank);
        rank_of_process.resize(std::max<size_t>(rank_of_process.size(), process + 1), -1);
        rank_of_process[process] = rank;
        needs_split |= process != rank;
        if (options.killed.count(rank)) for_processes.killed.insert(process);
    }

    const int processes = static_cast<int>(rank_of_process.size());
    // A rank that the body kills must not fail another's split.
    const Latch have_communicators(processes);
    const auto run_process = [&](int process) {
        simulate_hosts(host_ranks);
        const std::string forced = layout == hosts ? "" : layout.substr(size + 1);
        if (forced == "relays") setenv("LIBDDP_DIRECT_HOSTS", "1", 1);
        if (!forced.empty())
            setenv("LIBDDP_ALGORITHM", forced == "relays" ? "bandwidth" : forced.c_str(), 1);
        const int rank = rank_of_process[process];
        OwnedComm comm =
            needs_split ? split(create(), rank < 0 ? DDP_NO_COLOUR : 0, rank) : create();
        have_communicators.count_down();
        if (rank < 0) return;
        if (!options.killed.empty()) have_communicators.wait();
        ASSERT_EQ(ddp_comm_rank(comm), rank);
        ASSERT_EQ(ddp_comm_size(comm), size);
        for (int each = 0; each < size; each++) {
            ASSERT_EQ(ddp_comm_host(comm, each), hosts[each] - 'a');
        }
        body(comm, rank);
    };
    SCOPED_TRACE("layout " + layout);
    run_processes(processes, run_process, for_processes);
}

std::string name_of_layout(const testing::TestParamInfo<const char *> &layout) {
    return layout.param;
}

void Pending::expect_all(ddp_status expected, const std::vector<std::string> &parts) {
    for (ddp_work *work : works_) {
        EXPECT_TRUE(fails_with(ddp_work_wait(work, -1), expected, parts));
        ddp_work_release(work);
    }
    works_.clear();
}

Bytes pattern(uint64_t seed, size_t bytes) {
    Bytes made(bytes + sizeof seed);
    for (size_t at = 0; at < bytes; at += sizeof seed) {
        const uint64_t bits = oracle::random_bits(seed, 0, at);
        std::memcpy(&made[at], &bits, sizeof bits);
    }
    made.resize(bytes);
    return made;
}

ddp_status send_bytes(ddp_comm *comm, const Bytes &in, int to, int tag, ddp_work **work) {
    return ddp_send(comm, in.data(), in.size(), DDP_UINT8, to, tag, nullptr, work);
}

ddp_status recv_bytes(ddp_comm *comm, Bytes &out, int from, int tag, ddp_work **work) {
    return ddp_recv(comm, out.data(), out.size(), DDP_UINT8, from, tag, nullptr, nullptr, work);
}

ddp_failure failure_report(ddp_comm *comm) {
    auto report = sized<ddp_failure>();
    REQUIRE_OK(ddp_comm_failure(comm, &report));
    return report;
}

ddp_counters counters_of(ddp_comm *comm) {
    auto counters = sized<ddp_counters>();
    REQUIRE_OK(ddp_comm_counters(comm, &counters));
    return counters;
}

ddp_call_options label_option(const char *label) {
    auto options = sized<ddp_call_options>();
    options.label = label;
    return options;
}

namespace {
bool ends_early;
void end_if_early() {
    if (ends_early) _exit(0);
}
// Set before the library's handler, and so run after it.
const int handler_error = atexit(end_if_early);
} // namespace

void exit_without_destroying() {
    ends_early = handler_error == 0;
    exit(0);
}

std::string rank_name(int rank) { return "rank " + std::to_string(rank); }

void expect_usable(ddp_comm *comm) {
    int32_t bits = 1 << ddp_comm_rank(comm);
    REQUIRE_OK(ddp_allreduce(comm, &bits, &bits, 1, DDP_INT32, DDP_SUM, nullptr, nullptr));
    EXPECT_EQ(bits, (1 << ddp_comm_size(comm)) - 1);
}

std::vector<int64_t> gather_values(ddp_comm *comm, int64_t own) {
    std::vector<int64_t> all(ddp_comm_size(comm));
    REQUIRE_OK(ddp_allgather(comm, &own, all.data(), 1, DDP_INT64, nullptr, nullptr));
    return all;
}
