// The algorithms between hosts on up to 512 simulated ranks: results, steps and bytes.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "simulation/world.h"

namespace {

using Values = std::vector<uint32_t>;
using Hosts = std::vector<int>;

Hosts equal_hosts(int hosts, int ranks_each) {
    Hosts host_of(static_cast<size_t>(hosts) * ranks_each);
    for (size_t rank = 0; rank < host_of.size(); rank++)
        host_of[rank] = static_cast<int>(rank) / ranks_each;
    return host_of;
}

// Unequal, and with ranks in no order.
Hosts random_hosts(int size, int hosts, uint64_t seed) {
    std::mt19937_64 random(seed);
    Hosts host_of(size);
    for (int &host : host_of) host = static_cast<int>(std::min(random() % hosts, random() % hosts));
    return host_of;
}

class World {
  public:
    World(Hosts host_of, const char *algorithm, uint64_t seed)
        : host_of_(std::move(host_of)),
          world_(world_create(host_of_.data(), size(), algorithm, seed)) {}
    ~World() { world_destroy(world_); }
    World(const World &) = delete;
    World &operator=(const World &) = delete;
    operator world *() const { return world_; }
    int size() const { return static_cast<int>(host_of_.size()); }

  private:
    Hosts host_of_;
    world *world_;
};

// One collective of 32-bit integers on all ranks, and its oracle.
class Collective {
  public:
    Collective(const World &ranks, const char *kind, size_t count, int root = 0)
        : kind_(kind), size_(ranks.size()), count_(count), root_(root) {
        const bool reduces = kind_.find("reduce") != std::string::npos;
        const bool has_root = kind_ == "reduce" || kind_ == "gather" || sends_from_root();
        for (int rank = 0; rank < size_; rank++) {
            Values &in = in_.emplace_back(count * (deals() ? size_ : 1));
            for (size_t i = 0; i < in.size(); i++)
                in[i] = static_cast<uint32_t>((rank + 1) * 2654435761U * (i + 7) >> 3);
            Values &out = out_.emplace_back(receives(rank) ? count * (collects() ? size_ : 1) : 0);
            const world_call call = {
                kind,      DDP_INT32, reduces ? DDP_SUM : 0, has_root ? root : 0, count,
                in.data(), out.data()};
            world_submit(ranks, rank, &call);
        }
    }

    void check() const {
        Values expected;
        for (int rank = 0; rank < size_; rank++) {
            if (!receives(rank)) continue;
            if (expected.empty() || deals()) expected = expected_at(rank);
            ASSERT_TRUE(out_[rank] == expected) << kind_ << " of " << count_ << ", rank " << rank;
        }
    }

  private:
    bool sends_from_root() const { return kind_ == "broadcast" || kind_ == "scatter"; }
    bool deals() const { return kind_ == "alltoall" || kind_.find("scatter") != std::string::npos; }
    bool collects() const {
        return kind_ == "alltoall" || kind_.find("gather") != std::string::npos;
    }
    bool receives(int rank) const {
        return rank == root_ || (kind_ != "reduce" && kind_ != "gather");
    }

    Values expected_at(int rank) const {
        Values expected(out_[rank].size());
        for (int from = 0; from < size_; from++) {
            if (sends_from_root() && from != root_) continue;
            const uint32_t *block = in_[from].data() + (deals() ? rank * count_ : 0);
            uint32_t *target = expected.data() + (collects() ? from * count_ : 0);
            for (size_t i = 0; i < count_; i++) target[i] += block[i];
        }
        return expected;
    }

    std::string kind_;
    int size_;
    size_t count_;
    int root_;
    std::vector<Values> in_, out_;
};

const char *const kinds[] = {"allreduce", "reduce", "broadcast", "reduce_scatter",
                             "allgather", "gather", "scatter",   "alltoall"};

// All are submitted first, so that fast ranks run ahead of slow ones.
void run_every_kind(const Hosts &hosts, const char *algorithm, size_t total, uint64_t seed) {
    const World ranks(hosts, algorithm, seed);
    SCOPED_TRACE(std::to_string(ranks.size()) + " ranks, " + algorithm + ", seed " +
                 std::to_string(seed));
    std::vector<std::unique_ptr<Collective>> calls;
    for (const char *kind : kinds) {
        const size_t count = calls.size() < 3 ? total : total / ranks.size() + 1;
        const auto root = static_cast<int>((seed * 31 + calls.size() * 7) % ranks.size());
        calls.push_back(std::make_unique<Collective>(ranks, kind, count, root));
    }
    ASSERT_GE(world_run(ranks), 0) << "a deadlock, or: " << world_failure(ranks, 0);
    for (const auto &call : calls) call->check();
}

class Algorithm : public testing::TestWithParam<const char *> {};
INSTANTIATE_TEST_SUITE_P(Simulated, Algorithm, testing::Values("latency", "bandwidth", "relays"),
                         [](const auto &each) { return std::string(each.param); });

TEST_P(Algorithm, IsRightOnAnyNumberOfRanksAndHostsInAnyOrderOfDelivery) {
    for (int size = 1; size <= 40; size++) {
        run_every_kind(equal_hosts(size, 1), GetParam(), 50, size);
        run_every_kind(random_hosts(size, 2 + size % 7, size), GetParam(), 3000, 100 + size);
    }
}

TEST_P(Algorithm, IsRightWithMoreDataThanItsWindowsHold) {
    if (GetParam() == std::string("relays")) {
        run_every_kind({0, 1, 2, 0, 3, 4}, GetParam(), 1300001, 4);
        return;
    }
    run_every_kind(equal_hosts(2, 1), GetParam(), 1500001, 1);
    run_every_kind(equal_hosts(3, 1), GetParam(), 250001, 2);
    run_every_kind({0, 1, 0, 2, 0}, GetParam(), 1300001, 3);
}

TEST(Simulated, EachAlgorithmIsRightOn512Ranks) {
    for (const char *algorithm : {"latency", "bandwidth"}) {
        run_every_kind(equal_hosts(512, 1), algorithm, 1, 1);
        run_every_kind(random_hosts(509, 50, 2), algorithm, 1, 2);
    }
}

TEST_P(Algorithm, GivesAllRanksTheSameFloatsInAnyOrderOfDelivery) {
    constexpr size_t count = 20000;
    constexpr int size = 37;
    std::vector<float> first;
    for (uint64_t seed = 1; seed <= 4; seed++) {
        const World ranks(random_hosts(size, 11, 5), GetParam(), seed);
        std::vector<std::vector<float>> values(size, std::vector<float>(count));
        std::vector<double> exact(count);
        for (int rank = 0; rank < size; rank++) {
            std::mt19937 random(rank);
            float *data = values[rank].data();
            for (size_t i = 0; i < count; i++)
                exact[i] += data[i] = static_cast<float>(random() % 1000003) / 1e6F;
            const world_call call = {"allreduce", DDP_FLOAT32, DDP_AVG, 0, count, data, data};
            world_submit(ranks, rank, &call);
        }
        ASSERT_GE(world_run(ranks), 0);
        if (first.empty()) first = values[0];
        for (const auto &result : values) ASSERT_TRUE(result == first);
        for (size_t i = 0; i < count; i++) ASSERT_NEAR(first[i], exact[i] / size, 1e-6);
    }
}

TEST(Simulated, OneRankOf512ThatDisagreesIsNamedOnAll) {
    const World ranks(equal_hosts(64, 8), "auto", 1);
    std::vector<Values> values(512, Values(3));
    values[333].resize(1000000);
    for (int rank = 0; rank < 512; rank++) {
        uint32_t *data = values[rank].data();
        const world_call call = {"allreduce",         DDP_INT32, DDP_SUM, 0,
                                 values[rank].size(), data,      data};
        world_submit(ranks, rank, &call);
    }
    EXPECT_EQ(world_run(ranks), -1);
    for (int rank = 0; rank < 512; rank++) {
        const std::string message = world_failure(ranks, rank);
        ASSERT_NE(message.find("rank 333 (, pid 0) called allreduce of 1000000"), std::string::npos)
            << rank << ": " << message;
    }
}

struct Cost {
    int steps;
    std::vector<far_traffic> by_rank;

    template <typename T> T most(T far_traffic::*field) const {
        T found = 0;
        for (const far_traffic &rank : by_rank) found = std::max(found, rank.*field);
        return found;
    }
    size_t bytes_of(int first, int count) const {
        size_t bytes = 0;
        for (int rank = first; rank < first + count; rank++) bytes += by_rank[rank].bytes;
        return bytes;
    }
};

Cost cost_of(const Hosts &hosts, const char *algorithm, const char *kind, size_t count) {
    const World ranks(hosts, algorithm, 0);
    const Collective call(ranks, kind, count);
    Cost cost = {world_run(ranks), {}};
    call.check();
    for (int rank = 0; rank < ranks.size(); rank++)
        cost.by_rank.push_back(world_traffic(ranks, rank));
    return cost;
}

TEST(Theory, ASmallAllreduceTakesTheLogarithmOfTheHostsInStepsAndConnections) {
    for (int doublings = 1; doublings <= 9; doublings++) {
        const Cost cost = cost_of(equal_hosts(1 << doublings, 1), "latency", "allreduce", 2048);
        EXPECT_EQ(cost.steps, doublings);
        EXPECT_EQ(cost.most(&far_traffic::peers), doublings);
        for (const far_traffic &rank : cost.by_rank) ASSERT_EQ(rank.bytes, 8192U * doublings);
    }
    // Two more to fold hosts into a power of two, and two more within a host.
    EXPECT_EQ(cost_of(equal_hosts(511, 1), "latency", "allreduce", 1).steps, 8 + 2);
    EXPECT_EQ(cost_of(equal_hosts(64, 8), "latency", "allreduce", 1).steps, 6 + 2);
    EXPECT_EQ(cost_of(equal_hosts(63, 8), "latency", "allreduce", 1).steps, 5 + 2 + 2);
    EXPECT_EQ(cost_of(equal_hosts(512, 1), "auto", "barrier", 0).steps, 9);
}

TEST(Theory, InALargeAllreduceEachRankSendsAnEqualShareOfTheLeastThatIsPossible) {
    for (const auto &[hosts, each] : {std::pair{2, 1}, {2, 2}, {3, 1}, {7, 3}, {32, 1}, {8, 4}}) {
        const size_t bytes = size_t{64 << 10} * hosts * each;
        const Cost cost = cost_of(equal_hosts(hosts, each), "bandwidth", "allreduce", bytes / 4);
        for (const far_traffic &rank : cost.by_rank)
            ASSERT_EQ(rank.bytes, 2 * bytes * (hosts - 1) / hosts / each);
        EXPECT_EQ(cost.most(&far_traffic::peers), hosts - 1);
    }
}

TEST(Theory, ThroughRelaysAHostSendsAsLittleToFewOthers) {
    const size_t bytes = size_t{32 << 10} * 81;
    const Cost cost = cost_of(equal_hosts(81, 1), "bandwidth", "allreduce", bytes / 4);
    for (const far_traffic &rank : cost.by_rank) ASSERT_EQ(rank.bytes, 2 * bytes * 80 / 81);
    EXPECT_LE(cost.most(&far_traffic::peers), 8 + 8 + 7); // the last for the opening

    // With fewer pieces than hosts, the ranks of a host still share its traffic.
    const Cost few = cost_of(equal_hosts(16, 2), "relays", "allreduce", 8 * (32 << 10) / 4);
    for (size_t rank = 0; rank < 32; rank++) EXPECT_GE(few.by_rank[rank].bytes, 6U * (32 << 10));
}

TEST(Theory, ThePipelineTakesOneStepForEachStageAfterTheOpening) {
    EXPECT_EQ(cost_of(equal_hosts(512, 1), "bandwidth", "allreduce", 100).steps, 9 + 4);
    EXPECT_EQ(cost_of(equal_hosts(64, 8), "bandwidth", "allreduce", 100).steps, 6 + 2 + 4);
}

TEST(Theory, BlocksCrossToEachOtherHostOnceOnHundredsOfRanks) {
    for (const char *kind : {"reduce_scatter", "allgather"}) {
        for (const auto &[hosts, each] : {std::pair{484, 1}, {64, 8}}) {
            const Cost cost = cost_of(equal_hosts(hosts, each), "bandwidth", kind, 4);
            for (const far_traffic &rank : cost.by_rank)
                ASSERT_EQ(rank.bytes, 16U * (hosts - 1)) << kind;
        }
    }
}

TEST(Theory, NoHostSendsTheDataOfABroadcastOrAReduceMoreThanOnce) {
    constexpr size_t bytes = size_t{7} * 4 * 256 << 10;
    for (const char *kind : {"broadcast", "reduce"}) {
        const Cost cost = cost_of(equal_hosts(8, 2), "auto", kind, bytes / 4);
        for (int host = 0; host < 8; host++) EXPECT_LE(cost.bytes_of(2 * host, 2), bytes) << kind;
    }
}

TEST(Theory, TheCostModelChoosesFewStepsForLittleDataAndFewBytesForMuch) {
    const Hosts hosts = equal_hosts(16, 1);
    EXPECT_EQ(cost_of(hosts, "auto", "allreduce", 256).steps, 4);
    constexpr size_t bytes = 1 << 20;
    EXPECT_EQ(cost_of(hosts, "auto", "allreduce", bytes / 4).most(&far_traffic::bytes),
              2 * bytes * 15 / 16);
}

} // namespace
