// Results of the collectives, for every dtype, op, kind of memory, size and alignment.
#include <sys/mman.h>

#include <cfenv>
#include <random>

#include "core/harness.h"
#include "core/oracle.h"

namespace {

constexpr size_t guard = 128;
constexpr unsigned char guard_byte = 0xA5;

// Memory of a random kind and alignment, between guard bytes.
class Guarded {
  public:
    Guarded(ddp_comm *comm, size_t bytes, std::mt19937_64 &random)
        : buffer_(comm, bytes + 2 * guard, random() % 2), bytes_(bytes),
          start_(guard - (random() % 2 ? 0 : random() % 64)) {
        std::memset(buffer_.data(), guard_byte, bytes + 2 * guard);
    }
    unsigned char *data() { return buffer_.data() + start_; }
    bool guards_hold() {
        const auto intact = [](unsigned char byte) { return byte == guard_byte; };
        return std::all_of(buffer_.data(), data(), intact) &&
               std::all_of(data() + bytes_, buffer_.data() + bytes_ + 2 * guard, intact);
    }

  private:
    Buffer buffer_;
    size_t bytes_, start_;
};

// Empty, in the slot's first line, inline, one chunk of the ring, or several; often near a power
// of two, where the paths change.
size_t random_count(std::mt19937_64 &random, ddp_dtype dtype, int size_class) {
    const size_t limits[] = {1, 32, 16 << 10, 160 << 10, 700 << 10};
    const size_t most = limits[size_class] / ddp_dtype_size(dtype);
    if (most <= 1) return 0;
    size_t count = most / 4 + random() % (most - most / 4) + 1;
    if (random() % 3 == 0) count = (size_t{1} << (63 - __builtin_clzl(count))) + random() % 3 - 1;
    return count;
}

bool holds_input(const void *data, size_t count, ddp_dtype dtype, uint64_t seed, int rank) {
    std::vector<unsigned char> expected(count * ddp_dtype_size(dtype) + 1);
    oracle::fill(expected.data(), count, dtype, seed, rank);
    return std::memcmp(data, expected.data(), expected.size() - 1) == 0;
}

// Blocking on some ranks and asynchronous on others.
void call_either_way(std::mt19937_64 &own, const std::function<ddp_status(ddp_work **)> &call) {
    ddp_work *work = nullptr;
    REQUIRE_OK(call(own() % 2 ? &work : nullptr));
    if (work) REQUIRE_OK(wait_and_release(work));
}

void check_allreduce(ddp_comm *comm, std::mt19937_64 &own, size_t count, ddp_dtype dtype, ddp_op op,
                     uint64_t seed) {
    SCOPED_TRACE(std::to_string(count) + " " + ddp_dtype_name(dtype) + ", op " +
                 std::to_string(op));
    const int rank = ddp_comm_rank(comm);
    const size_t bytes = count * ddp_dtype_size(dtype);
    Guarded out(comm, bytes, own);
    Guarded apart(comm, bytes, own);
    unsigned char *in = own() % 2 ? out.data() : apart.data();
    oracle::fill(in, count, dtype, seed, rank);
    call_either_way(own, [&](ddp_work **work) {
        return ddp_allreduce(comm, in, out.data(), count, dtype, op, nullptr, work);
    });
    // The bits are equal everywhere, so one rank's check covers all.
    if (rank == static_cast<int>(seed % ddp_comm_size(comm))) {
        EXPECT_EQ(oracle::first_wrong(out.data(), count, dtype, op, seed, ddp_comm_size(comm)),
                  count);
    }
    expect_same_on_all_ranks(comm, out.data(), bytes);
    EXPECT_TRUE(out.guards_hold() && apart.guards_hold());
    EXPECT_TRUE(in == out.data() || holds_input(in, count, dtype, seed, rank));
}

void check_broadcast(ddp_comm *comm, std::mt19937_64 &own, size_t count, ddp_dtype dtype, int root,
                     uint64_t seed) {
    const size_t bytes = count * ddp_dtype_size(dtype);
    Guarded out(comm, bytes, own);
    Guarded apart(comm, bytes, own);
    unsigned char *in = own() % 2 ? out.data() : apart.data();
    if (ddp_comm_rank(comm) == root) {
        oracle::fill(in, count, dtype, seed, root);
    } else if (own() % 2) {
        in = nullptr;
    }
    call_either_way(own, [&](ddp_work **work) {
        return ddp_broadcast(comm, in, out.data(), count, dtype, root, nullptr, work);
    });
    EXPECT_TRUE(holds_input(out.data(), count, dtype, seed, root)) << count << " from " << root;
    EXPECT_TRUE(out.guards_hold() && apart.guards_hold());
}

void check_allgather(ddp_comm *comm, std::mt19937_64 &own, size_t count, ddp_dtype dtype,
                     uint64_t seed) {
    const int rank = ddp_comm_rank(comm);
    const size_t bytes = count * ddp_dtype_size(dtype);
    Guarded out(comm, bytes * ddp_comm_size(comm), own);
    Guarded apart(comm, bytes, own);
    unsigned char *in = own() % 2 ? out.data() + rank * bytes : apart.data();
    oracle::fill(in, count, dtype, seed, rank);
    call_either_way(own, [&](ddp_work **work) {
        return ddp_allgather(comm, in, out.data(), count, dtype, nullptr, work);
    });
    for (int from = 0; from < ddp_comm_size(comm); from++) {
        EXPECT_TRUE(holds_input(out.data() + from * bytes, count, dtype, seed, from)) << count;
    }
    EXPECT_TRUE(out.guards_hold() && apart.guards_hold());
}

class Collectives : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Collectives, testing::Values(1, 2, 3, 4, 7));

TEST_P(Collectives, AllreduceMatchesTheOracle) {
    run_ranks(GetParam(), [](Comm &comm, int rank) {
        std::mt19937_64 common(GetParam());
        std::mt19937_64 own(100 + rank);
        for (ddp_dtype dtype = DDP_FLOAT32; dtype <= DDP_INT64; dtype++) {
            for (ddp_op op = DDP_SUM; op <= DDP_MAX; op++) {
                // Each dtype meets the largest sizes with one op, and each op with some dtype.
                const int size_classes = (dtype + op) % 5 == 0 ? 5 : 4;
                for (int size_class = 0; size_class < size_classes; size_class++) {
                    const size_t count = random_count(common, dtype, size_class);
                    check_allreduce(comm, own, count, dtype, op, common());
                }
            }
        }
    });
}

TEST_P(Collectives, BroadcastAndAllgatherCopyExactly) {
    run_ranks(GetParam(), [](Comm &comm, int rank) {
        std::mt19937_64 common(GetParam());
        std::mt19937_64 own(200 + rank);
        for (ddp_dtype dtype = DDP_FLOAT32; dtype <= DDP_INT64; dtype++) {
            for (int size_class = 0; size_class < 5; size_class++) {
                const size_t count = random_count(common, dtype, size_class);
                const int root = static_cast<int>(common() % GetParam());
                check_broadcast(comm, own, count, dtype, root, common());
                check_allgather(comm, own, count, dtype, common());
            }
        }
    });
}

TEST(Collectives, RunOnManyMoreRanksThanCores) {
    run_ranks(37, [](Comm &comm, int rank) {
        std::mt19937_64 own(rank);
        for (const size_t count : {1, 200, 5000, 400000}) {
            check_allreduce(comm, own, count, DDP_FLOAT32, DDP_SUM, count);
            check_broadcast(comm, own, count, DDP_INT8, 36, count);
        }
        check_allreduce(comm, own, 3000, DDP_BFLOAT16, DDP_AVG, 1);
        check_allgather(comm, own, 3000, DDP_INT32, 2);
    });
}

TEST(Collectives, BitsDependOnNeitherMemoryNorSizeNorKernelsNorRoundingMode) {
    run_processes(3, [](int rank) {
        constexpr size_t count = 100000;
        std::vector<float> expected(count);
        std::vector<float> term(count);
        for (int from = 0; from < 3; from++) {
            oracle::fill(term.data(), count, DDP_FLOAT32, 5, from);
            for (size_t i = 0; i < count; i++) expected[i] += term[i];
        }
        if (rank == 1) setenv("LIBDDP_KERNELS", "scalar", 1);
        if (rank == 2) std::fesetround(FE_UPWARD);
        const Comm comm;
        for (const bool shared : {false, true}) {
            for (const size_t used : {size_t{3}, size_t{1000}, count}) {
                Buffer buffer(comm, 4 * used, shared);
                oracle::fill(buffer.data(), used, DDP_FLOAT32, 5, rank);
                REQUIRE_OK(sum(comm, buffer.data<float>(), used));
                EXPECT_EQ(std::memcmp(buffer.data(), expected.data(), 4 * used), 0) << used;
            }
        }
        EXPECT_EQ(std::fegetround(), rank == 2 ? FE_UPWARD : FE_TONEAREST);
    });
}

TEST(Collectives, BarrierWaitsForTheLastRank) {
    auto *arrived = static_cast<int *>(
        mmap(nullptr, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    run_ranks(3, [&](Comm &comm, int rank) {
        for (int round = 1; round <= 6; round++) {
            if (rank == round % 3) sleep_seconds(0.02);
            __atomic_add_fetch(arrived, 1, __ATOMIC_SEQ_CST);
            REQUIRE_OK(barrier(comm));
            EXPECT_GE(__atomic_load_n(arrived, __ATOMIC_SEQ_CST), 3 * round);
        }
    });
    munmap(arrived, sizeof(int));
}

TEST(Collectives, EmptyBuffersMayBeNull) {
    run_ranks(2, [](Comm &comm, int) {
        EXPECT_EQ(sum(comm, nullptr, 0), DDP_OK);
        EXPECT_EQ(ddp_broadcast(comm, nullptr, nullptr, 0, DDP_INT8, 1, nullptr, nullptr), DDP_OK);
        EXPECT_EQ(ddp_allgather(comm, nullptr, nullptr, 0, DDP_INT8, nullptr, nullptr), DDP_OK);
    });
}

TEST(Collectives, SharedBuffersOfSeveralChunks) {
    run_ranks(3, [](Comm &comm, int rank) {
        constexpr size_t count = (33 << 20) / 8 + 5;
        Buffer buffer(comm, 8 * count, true);
        auto *values = buffer.data<size_t>();
        for (size_t i = 0; i < count; i++) values[i] = i + rank;
        REQUIRE_OK(
            ddp_allreduce(comm, values, values, count, DDP_INT64, DDP_SUM, nullptr, nullptr));
        if (rank != 1) values[count - 1] = 0;
        REQUIRE_OK(ddp_broadcast(comm, values, values, count, DDP_INT64, 1, nullptr, nullptr));
        size_t wrong = 0;
        for (size_t i = 0; i < count; i++) wrong += values[i] != 3 * i + 3;
        EXPECT_EQ(wrong, 0U);
    });
}

TEST(Collectives, TrafficStaysNearTheLeastPossible) {
    for (const int size : {4, 8}) {
        run_ranks(size, [](Comm &comm, int) {
            constexpr size_t bytes = 2 << 20;
            uint64_t before = 0;
            for (const bool shared : {true, false}) {
                Buffer buffer(comm, bytes, shared);
                REQUIRE_OK(sum(comm, buffer.data<float>(), bytes / 4));
                auto counters = sized<ddp_counters>();
                REQUIRE_OK(ddp_comm_counters(comm, &counters));
                const uint64_t moved = counters.bytes_read + counters.bytes_written - before;
                before += moved;
                EXPECT_GE(moved, (shared ? 2 : 4) * bytes);
                EXPECT_LE(moved, shared ? 2 * bytes : 6 * bytes);
                EXPECT_EQ(counters.operations, shared ? 1U : 2U);
            }
        });
    }
}

} // namespace
