// Collectives, messages and groups on a device: their results, and their order in the streams.
#include "core/trial.h"
#include "cuda_double.h"
#include "devices/rig.h"
#include "support/captured_log.h"

namespace {

// A trial whose memory, guards and all, goes to the device and comes back.
class DeviceTrial {
  public:
    DeviceTrial(ddp_comm *comm, Lane &lane, const Plan &plan) : lane_(lane), trial_(comm, plan) {
        for (const auto &[host, bytes, padding] : trial_.memory()) {
            auto *block = static_cast<unsigned char *>(lane.allocate(bytes + 16));
            copies_.push_back({host, block + padding, bytes});
            lane.upload(copies_.back().device, host, bytes);
        }
    }
    ddp_status submit(const ddp_call_options *options, ddp_work **work = nullptr) {
        return trial_.submit([&](void *data) { return moved(data); }, options, work);
    }
    void check() {
        for (const Copy &each : copies_) lane_.download(each.host, each.device, each.bytes);
        trial_.check();
    }

  private:
    struct Copy {
        unsigned char *host, *device;
        size_t bytes;
    };
    void *moved(void *data) const {
        auto *at = static_cast<unsigned char *>(data);
        for (const Copy &each : copies_) {
            if (at >= each.host && at < each.host + each.bytes)
                return each.device + (at - each.host);
        }
        return nullptr;
    }
    Lane &lane_;
    Trial trial_;
    std::vector<Copy> copies_;
};

// Among three ranks NCCL rounds 16-bit floats more often than the oracle allows.
Plan plan_for(Kind kind, size_t bytes, int ranks, uint64_t seed) {
    Plan plan = random_plan(kind, bytes, ranks, seed);
    if (ranks > 2 && ddp_dtype_size(plan.dtype) == 2) plan.dtype = DDP_FLOAT32;
    return plan;
}

class DeviceCalls : public WayTest {};
INSTANTIATE_WAYS(DeviceCalls, "nccl", "staged", "alone", "three", "hosts");

TEST_P(DeviceCalls, EveryCollectiveGivesTheOraclesResult) {
    run([](OwnedComm &comm, Lane &lane, int rank) {
        uint64_t seed = 0;
        for (const size_t bytes : {0, 8, 24, 100, 5000, 200000}) {
            for (int kind = 0; kind < KIND_COUNT; kind++, seed++) {
                DeviceTrial trial(comm, lane,
                                  plan_for(static_cast<Kind>(kind), bytes, size(), seed));
                ddp_work *work = nullptr;
                const uint64_t manner = (seed + rank) % 3;
                REQUIRE_OK(trial.submit(lane.options(), manner ? &work : nullptr));
                if (manner == 1) REQUIRE_OK(ddp_work_wait_on_stream(work, lane.stream()));
                if (manner == 2) REQUIRE_OK(ddp_work_wait(work, -1));
                ddp_work_release(work);
                trial.check();
            }
        }
        REQUIRE_OK(ddp_comm_synchronize(comm));
        EXPECT_STREQ(ddp_comm_device_transport(comm), is_staged() ? "staged" : "nccl");
    });
}

TEST_P(DeviceCalls, AGroupMixesWhatNcclCarriesWithWhatIsStaged) {
    run([](OwnedComm &comm, Lane &lane, int rank) {
        const Group group(comm);
        ddp_call_options options = *lane.options();
        options.group = group;
        std::vector<std::unique_ptr<DeviceTrial>> trials;
        for (const Plan &plan : {Plan{ALLREDUCE, 300}, Plan{ALLREDUCE, 9, DDP_INT32, DDP_BIT_XOR},
                                 Plan{ALLTOALLV, 50}, Plan{BROADCAST, 7}}) {
            trials.push_back(std::make_unique<DeviceTrial>(comm, lane, plan));
            REQUIRE_OK(trials.back()->submit(&options));
        }
        const int next = (rank + 1) % size();
        const int previous = (rank + size() - 1) % size();
        float *got[2];
        for (const int tag : {0, 1}) {
            got[tag] = lane.floats(40, -1);
            const float *sent = lane.floats(40, static_cast<float>(10 * rank + tag));
            REQUIRE_OK(ddp_send(comm, sent, 40, DDP_FLOAT32, next, tag, &options, nullptr));
            REQUIRE_OK(ddp_recv(comm, got[tag], 40, DDP_FLOAT32, previous, tag, nullptr, &options,
                                nullptr));
        }
        REQUIRE_OK(group.submit());
        for (const auto &trial : trials) trial->check();
        for (const int tag : {0, 1})
            EXPECT_EQ(lane.get<float>(got[tag], 40),
                      Floats(40, static_cast<float>(10 * previous + tag)));
    });
}

class DevicePairs : public WayTest {};
INSTANTIATE_WAYS(DevicePairs, "nccl", "staged");

TEST_P(DevicePairs, MessagesArriveBeforeAndAfterAttaching) {
    run([](OwnedComm &comm, Lane &lane, int rank) {
        for (const bool is_attached : {false, true}) {
            if (is_attached) REQUIRE_OK(ddp_comm_attach_device(comm, DDP_DEVICE_CUDA, 0));
            EXPECT_EQ(*ddp_comm_device_transport(comm) != 0, is_attached);
            float *values = lane.floats(9, static_cast<float>(rank + 5));
            auto message = sized<ddp_message>();
            if (rank == 0) {
                REQUIRE_OK(ddp_send(comm, values, 4, DDP_FLOAT32, 1, 0, lane.options(), nullptr));
                REQUIRE_OK(ddp_send(comm, values, 2, DDP_FLOAT32, 1, 7, lane.options(), nullptr));
                continue;
            }
            REQUIRE_OK(
                ddp_recv(comm, values, 4, DDP_FLOAT32, 0, 0, &message, lane.options(), nullptr));
            EXPECT_EQ(message.count, 4U);
            REQUIRE_OK(ddp_recv(comm, values + 5, 4, DDP_FLOAT32, DDP_ANY_RANK, 7, &message,
                                lane.options(), nullptr));
            EXPECT_EQ(std::make_pair(message.rank, message.count), std::make_pair(0, size_t{2}));
            EXPECT_EQ(lane.get<float>(values, 9), (Floats{5, 5, 5, 5, 6, 5, 5, 6, 6}));
        }
    });
}

TEST_P(DevicePairs, TheBlocksOfAVariedCallMayLieInSeparateAllocations) {
    run([](OwnedComm &comm, Lane &lane, int rank) {
        float *blocks[] = {lane.floats(3, 0), lane.floats(1 << 20, 0), lane.floats(3, 0)};
        float *base = std::min(blocks[0], blocks[2]);
        const size_t counts[] = {3, 3};
        const size_t offsets[] = {static_cast<size_t>(blocks[0] - base),
                                  static_cast<size_t>(blocks[2] - base)};
        REQUIRE_OK(ddp_allgatherv(comm, lane.floats(3, static_cast<float>(rank + 1)), base, counts,
                                  offsets, DDP_FLOAT32, lane.options(), nullptr));
        EXPECT_EQ(lane.get<float>(blocks[0], 3), Floats(3, 1));
        EXPECT_EQ(lane.get<float>(blocks[2], 3), Floats(3, 2));
    });
}

TEST_P(DevicePairs, ASplitHasItsOwnConnectionAndOnlySharedGpusAreLogged) {
    run([](OwnedComm &comm, Lane &lane, int rank) {
        const CapturedLog log;
        expect_usable_on(lane, comm);
        EXPECT_EQ(contains(log.text(), "Ranks 0 and 1 share a GPU"), is_staged() && rank == 1);
        const OwnedComm reversed = split(comm, 0, -rank);
        float *value = lane.floats(1, static_cast<float>(rank));
        REQUIRE_OK(
            ddp_broadcast(reversed, value, value, 1, DDP_FLOAT32, 0, lane.options(), nullptr));
        expect_usable(comm);
        comm.destroy();
        expect_usable_on(lane, reversed);
        EXPECT_EQ(lane.get<float>(value, 1), Floats{1});
    });
}

TEST(DeviceStreams, ACallWaitsForItsStreamAndTheHostWaitsForNothing) {
    run_way("nccl", [](OwnedComm &comm, Lane &lane, int rank) {
        Lane reader;
        float *values[] = {lane.floats(3, 0), lane.floats(3, 0)};
        float *copy = lane.floats(3, 0);
        expect_usable_on(lane, comm);
        lane.hold();
        for (float *each : values) lane.put(each, Floats(3, static_cast<float>(rank + 1)));
        ddp_work *work = nullptr;
        REQUIRE_OK(sum_on(lane, comm, values[1], 3, &work));
        REQUIRE_OK(sum_on(lane, comm, values[0], 3));
        REQUIRE_OK(ddp_work_wait_on_stream(work, reader.stream()));
        REQUIRE_OK(gpu_copy(lane.device(), copy, values[1], 3 * sizeof *copy, reader.stream()));
        expect_usable(comm);
        EXPECT_EQ(ddp_work_wait(work, 0.05), DDP_PENDING);
        lane.release();
        EXPECT_EQ(reader.get<float>(copy, 3), Floats(3, 3));
        EXPECT_EQ(lane.get<float>(values[0], 3), Floats(3, 3));
        const Latch called;
        REQUIRE_OK(ddp_work_on_complete(
            work, [](void *user, ddp_status) { static_cast<Latch *>(user)->count_down(); },
            const_cast<Latch *>(&called)));
        called.wait();
        EXPECT_EQ(wait_and_release(work), DDP_OK);
    });
}

TEST(DeviceStreams, DestroyLetsWhatAStreamAwaitsFinish) {
    run_way("nccl", [](OwnedComm &comm, Lane &lane, int rank) {
        expect_usable_on(lane, comm);
        float *values = lane.floats(3, 2);
        if (rank == 1) sleep_seconds(0.2);
        REQUIRE_OK(sum_on(lane, comm, values, 3));
        comm.destroy();
        EXPECT_EQ(lane.get<float>(values, 3), Floats(3, 4));
    });
}

TEST(DeviceMemory, IsZeroedAndOutlivesItsCommunicator) {
    run_way("alone", [](OwnedComm &comm, Lane &lane, int) {
        auto options = sized<ddp_mem_options>();
        options.device_type = DDP_DEVICE_CUDA;
        void *data = nullptr;
        EXPECT_TRUE(fails_with(ddp_mem_alloc(comm, size_t{1} << 42, &options, &data),
                               DDP_ERROR_RESOURCE, {"CUDA device 0"}));
        REQUIRE_OK(ddp_mem_alloc(comm, 400, &options, &data));
        comm.destroy();
        EXPECT_EQ(lane.get<float>(data, 100), Floats(100, 0));
        EXPECT_EQ(ddp_mem_free(data), DDP_OK);
        EXPECT_EQ(ddp_mem_free(data), DDP_ERROR_ARGUMENT);
    });
}

TEST(DoubledStreams, WorkWithAHandleRunsOnAStreamOfHighPriority) {
    run_way("nccl", [](OwnedComm &comm, Lane &lane, int) {
        expect_usable_on(lane, comm);
        EXPECT_EQ(NCCL_DOUBLE(count)().last_stream, lane.stream());
        ddp_work *work = nullptr;
        REQUIRE_OK(sum_on(lane, comm, lane.floats(1, 1), 1, &work));
        void *used = NCCL_DOUBLE(count)().last_stream;
        EXPECT_NE(used, lane.stream());
        EXPECT_LT(cuda_double_stream_priority(used), 0);
        EXPECT_EQ(wait_and_release(work), DDP_OK);
        EXPECT_EQ(cuda_double_count_live(1).retained_contexts, 0);
    });
}

TEST(DoubledStreams, WithoutNcclOnOneRankAllStage) {
    run_way(
        "nccl",
        [](OwnedComm &comm, Lane &lane, int rank) {
            const CapturedLog log;
            expect_usable_on(lane, comm);
            EXPECT_STREQ(ddp_comm_device_transport(comm), "staged");
            EXPECT_EQ(contains(log.text(), "2.17.1, but 2.18.0 or later is needed"), rank == 1);
        },
        {},
        [](int rank) {
            // From here on the process holds the double, under NCCL's name.
            NCCL_DOUBLE(count)();
            unsetenv("LIBDDP_NCCL_LIBRARY");
            if (rank == 1) setenv("NCCL_DOUBLE_VERSION", "21701", 1);
        });
}

} // namespace
