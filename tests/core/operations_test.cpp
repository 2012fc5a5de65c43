// Every collective against the oracle, on every kind of layout and with each algorithm.
#include "core/oracle.h"
#include "core/trial.h"

namespace {

void cover_dtypes_and_ops(ddp_comm *comm) {
    const size_t counts[] = {1, 7, 67, 701, 9001};
    const int size = ddp_comm_size(comm);
    uint64_t seed = 0;
    for (ddp_dtype dtype = DDP_FLOAT32; dtype <= DDP_INT64; dtype++) {
        const ddp_op last_op = oracle::is_float(dtype) ? DDP_MAX : DDP_LOGICAL_XOR;
        for (int kind = 0; kind < BARRIER; kind++) {
            const bool has_op = reduces(static_cast<Kind>(kind));
            for (ddp_op op = DDP_SUM; op <= (has_op ? last_op : DDP_SUM); op++) {
                const uint64_t bits = oracle::random_bits(++seed, size, 0);
                const int root = static_cast<int>(seed % size);
                Trial(comm, {static_cast<Kind>(kind), counts[bits % 5], dtype, op, root, seed})
                    .run();
            }
        }
    }
}

void cover_roots(ddp_comm *comm) {
    const int size = ddp_comm_size(comm);
    for (const Kind kind : {REDUCE, BROADCAST, GATHER, GATHERV, SCATTER, SCATTERV}) {
        for (int root = 0; root < size; root++) {
            for (const size_t bytes : {40, 100000}) {
                Plan plan = random_plan(kind, bytes, size, bytes + root);
                plan.root = root;
                Trial(comm, plan).run();
            }
        }
    }
}

void cover_sizes(ddp_comm *comm) {
    const int size = ddp_comm_size(comm);
    for (const size_t bytes : {0, 1, 24, 300, 3000, 20000, 150000}) {
        run_every_kind(comm, bytes, bytes + size);
    }
    // Buffers of several MiB, which take many chunks.
    for (int kind = 0; kind < BARRIER; kind++) {
        const bool has_one_block = kind == ALLREDUCE || kind == REDUCE || kind == BROADCAST;
        const size_t bytes = (5 << 20) / (has_one_block ? 1 : size);
        Trial(comm, random_plan(static_cast<Kind>(kind), bytes, size, size)).run();
    }
}

// All are submitted before any is awaited, so that ranks run ahead of each other.
void cover_a_queue(ddp_comm *comm) {
    Trials trials;
    Pending pending;
    for (uint64_t seed = 0; seed < 60; seed++) {
        trials.push_back(
            std::make_unique<Trial>(comm, any_plan(1 << 18, ddp_comm_size(comm), seed)));
        REQUIRE_OK(trials.back()->submit(nullptr, pending.add()));
    }
    pending.expect_all();
    for (const auto &trial : trials) trial->check();
}

class Operations : public LayoutTest {};
INSTANTIATE_LAYOUTS(Operations, "a", "aa", "aaa", "aaaaa", "aaaaaaaa", "ab", "ab_latency",
                    "ab_bandwidth", "abc_latency", "abc_bandwidth", "abcd", "abcde_latency",
                    "abcde_relays", "abcdefgh", "aabb", "aabbc_latency", "aabbc_bandwidth",
                    "aaabbbcc", "abab", "abbb_bandwidth", "abcbab_bandwidth");

TEST_P(Operations, MatchTheOracleAndTouchNothingElse) {
    run([](OwnedComm &comm, int) {
        cover_dtypes_and_ops(comm);
        cover_roots(comm);
        cover_sizes(comm);
        cover_a_queue(comm);
    });
}

class SizeEdges : public LayoutTest {};
INSTANTIATE_LAYOUTS(SizeEdges, "aa", "ab", "aab");

// Limits of packets, slots and chunks tend to be powers of two.
TEST_P(SizeEdges, OneElementAroundEachPowerOfTwo) {
    run([](OwnedComm &comm, int) {
        for (size_t power = 1; power <= 1 << 18; power *= 2) {
            for (const Kind kind : {ALLREDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, ALLTOALL}) {
                for (size_t count = power - 1; count <= power + 1; count++) {
                    Trial(comm, {kind, count, DDP_INT32, DDP_SUM, 1, count}).run();
                }
            }
        }
    });
}

// Some ranks' blocks travel with the signature and others' do not, in the same call.
TEST_P(SizeEdges, VariedBlocksOnBothSidesOfWhatIsPacked) {
    run([](OwnedComm &comm, int) {
        uint64_t seed = 0;
        for (const size_t most : {2, 5, 700, 1500, 3000, 6000}) {
            for (const Kind kind : {REDUCE_SCATTERV, ALLGATHERV, GATHERV, SCATTERV, ALLTOALLV}) {
                for (int round = 0; round < 8; round++)
                    Trial(comm, {kind, most, DDP_INT32, DDP_SUM, round % 2, ++seed}).run();
            }
        }
    });
}

class Barrier : public LayoutTest {};
INSTANTIATE_LAYOUTS(Barrier, "abc", "aabbc");

TEST_P(Barrier, WaitsForEachRank) {
    std::vector<std::unique_ptr<Latch>> have_waited(size());
    for (auto &latch : have_waited) latch = std::make_unique<Latch>(size() - 1);
    run([&](OwnedComm &comm, int rank) {
        for (int late = 0; late < size(); late++) {
            if (rank == late) have_waited[late]->wait();
            ddp_work *work = nullptr;
            REQUIRE_OK(ddp_barrier(comm, nullptr, &work));
            if (rank != late) {
                EXPECT_EQ(ddp_work_wait(work, 0.03), DDP_PENDING);
                have_waited[late]->count_down();
            }
            REQUIRE_OK(wait_and_release(work));
        }
    });
}

class Background : public LayoutTest {};
INSTANTIATE_LAYOUTS(Background, "aaa", "aabb");

TEST_P(Background, WorkCompletesWhileNoThreadCallsTheLibrary) {
    const Latch have_completed(size() * KIND_COUNT);
    run([&](OwnedComm &comm, int) {
        Trials trials;
        for (int kind = 0; kind < KIND_COUNT; kind++) {
            const Plan plan = random_plan(static_cast<Kind>(kind), 500000, size(), 1);
            trials.push_back(std::make_unique<Trial>(comm, plan));
            ddp_work *work = nullptr;
            REQUIRE_OK(trials.back()->submit(nullptr, &work));
            const auto on_complete = [](void *latch, ddp_status status) {
                EXPECT_EQ(status, DDP_OK);
                static_cast<Latch *>(latch)->count_down();
            };
            REQUIRE_OK(
                ddp_work_on_complete(work, on_complete, const_cast<Latch *>(&have_completed)));
            ddp_work_release(work);
        }
        have_completed.wait();
        for (const auto &trial : trials) trial->check();
    });
}

} // namespace
