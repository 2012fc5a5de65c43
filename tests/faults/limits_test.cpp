// Under any limit, a job works or says which limit to raise.
#include <sys/resource.h>

#include <atomic>

#include "core/layouts.h"
#include "faults/own_create.h"
#include "support/captured_log.h"
#include "support/census.h"

namespace {

struct Limit {
    int resource;
    const char *remedy;
    std::function<long()> in_use;
    long least, step;
};

// Create, every pair's messages, shared and private buffers. Allocates nothing of its own.
ddp_status work(const ddp_comm_options &options, std::vector<float> &values) {
    ddp_comm *comm = nullptr;
    void *shared = nullptr;
    ddp_status status = ddp_comm_create(&options, &comm);
    if (status != DDP_OK) return status;
    const size_t half = values.size() / 2;
    const int size = ddp_comm_size(comm);
    std::fill(values.begin(), values.end(), 1);
    status =
        ddp_alltoall(comm, &values[0], &values[half], half / size, DDP_FLOAT32, nullptr, nullptr);
    if (status == DDP_OK) status = ddp_mem_alloc(comm, 4 * half, nullptr, &shared);
    if (status == DDP_OK) {
        status = ddp_allreduce(comm, &values[half], shared, half, DDP_FLOAT32, DDP_SUM, nullptr,
                               nullptr);
    }
    if (status == DDP_OK) EXPECT_EQ(static_cast<float *>(shared)[half - 1], size);
    if (status == DDP_OK) status = barrier(comm);
    ddp_mem_free(shared);
    ddp_comm_destroy(comm);
    return status;
}

class Limits : public LayoutTest {
  protected:
    static bool works_under(const Limit &limit, long room, int limited) {
        const Shared<std::atomic<bool>> has_failed;
        run_processes(size(), [&](int rank) {
            simulate_layout(GetParam());
            setenv("LIBDDP_LOG", "off", 1);
            std::vector<float> values(size_t{200000} * size());
            const ddp_comm_options options = options_ended_by(*has_failed);
            if (rank != limited) {
                const ddp_status status = work(options, values);
                EXPECT_NE(status, DDP_ERROR_TIMEOUT) << ddp_last_error();
                return;
            }
            rlimit before{};
            getrlimit(limit.resource, &before);
            const rlimit tight = {static_cast<rlim_t>(limit.in_use() + room), before.rlim_max};
            ASSERT_EQ(setrlimit(limit.resource, &tight), 0);
            const ddp_status status = work(options, values);
            setrlimit(limit.resource, &before);
            *has_failed = status != DDP_OK;
            if (*has_failed) EXPECT_PRED2(contains, ddp_last_error(), limit.remedy);
            EXPECT_NE(status, DDP_ERROR_TIMEOUT) << ddp_last_error();
        });
        return !*has_failed;
    }

    static void raise_until_it_works(const Limit &limit) {
        for (const int limited : {0, size() - 1}) {
            int steps = 0;
            for (long room = limit.least; !HasFailure();
                 room += std::max(limit.step, room / 2), steps++) {
                SCOPED_TRACE(testing::Message() << "rank " << limited << " has room for " << room);
                ASSERT_LT(steps, 100);
                if (works_under(limit, room, limited)) break;
            }
            EXPECT_GT(steps, 0);
        }
    }
};
INSTANTIATE_LAYOUTS(Limits, "aaa", "aabb");

TEST_P(Limits, OnDescriptors) {
    raise_until_it_works(
        {RLIMIT_NOFILE, "ulimit -n", [] { return take_census().descriptors - 1; }, 0, 1});
}

TEST_P(Limits, OnFileSize) {
    raise_until_it_works({RLIMIT_FSIZE, "ulimit -f", [] { return 0; }, 1 << 16, 1 << 20});
}

// Sanitizers end the process when their own memory runs out.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST_P(Limits, OnAddressSpace) {
    raise_until_it_works(
        {RLIMIT_AS, "ulimit -v", [] { return memory_in_use("VmSize:"); }, 1 << 19, 3 << 20});
}
#endif

// Connections and their buffers are made when they are first needed, which may be long after
// create.
void exhaust_after_create(int resource, const char *remedy, const std::function<long()> &limit) {
    const Latch is_limited, have_created(5);
    run_layout("abcde", [&](OwnedComm &comm, int rank) {
        CapturedLog log;
        std::vector<float> in(500000), out(in.size());
        have_created.count_down();
        have_created.wait();
        rlimit before{};
        getrlimit(resource, &before);
        const rlimit tight = {static_cast<rlim_t>(limit()), before.rlim_max};
        if (rank == 2) ASSERT_EQ(setrlimit(resource, &tight), 0);
        if (rank == 2) is_limited.count_down();
        is_limited.wait();
        const ddp_call_options options = timeout_option(15);
        ddp_status status = ddp_alltoall(comm, in.data(), out.data(), in.size() / 5, DDP_FLOAT32,
                                         &options, nullptr);
        if (status == DDP_OK) status = ddp_barrier(comm, &options, nullptr);
        setrlimit(resource, &before);
        EXPECT_NE(status, DDP_ERROR_TIMEOUT) << ddp_last_error();
        comm.destroy();
        if (rank == 2 && status != DDP_OK)
            EXPECT_PRED2(contains, log.text() + ddp_last_error(), remedy);
    });
}

TEST(LateLimits, OnDescriptors) {
    for (const int room : {0, 1, 2, 3}) {
        exhaust_after_create(RLIMIT_NOFILE, "ulimit -n",
                             [&] { return take_census().descriptors - 1 + room; });
    }
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST(LateLimits, OnAddressSpace) {
    // With no page left at all, glibc ends a thread that first uses a library's thread-local data.
    for (const long room : {1 << 19, 1 << 20, 4 << 20, 8 << 20}) {
        exhaust_after_create(RLIMIT_AS, "ulimit -v",
                             [&] { return memory_in_use("VmSize:") + room; });
    }
}
#endif

} // namespace
