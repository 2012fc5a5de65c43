// Bad input, and ranks that die, disagree or are late, with kernels pending on the device.
#include <csignal>

#include "cuda_double.h"
#include "devices/rig.h"

namespace {

ddp_call_options with_timeout(const Lane &lane, double seconds) {
    ddp_call_options options = *lane.options();
    options.timeout_seconds = seconds;
    return options;
}

class DeviceFailures : public WayTest {};
INSTANTIATE_WAYS(DeviceFailures, "nccl", "staged", "three");

TEST_P(DeviceFailures, BadInputIsRefusedAndTheCommunicatorLivesOn) {
    run([](OwnedComm &comm, Lane &lane, int) {
        expect_usable_on(lane, comm);
        float on_host[4] = {};
        float *values = lane.floats(4, 1);
        EXPECT_TRUE(fails_with(sum_on(lane, comm, on_host, 4), DDP_ERROR_ARGUMENT, {"in", "host"}));
        EXPECT_TRUE(fails_with(
            ddp_allreduce(comm, values, on_host, 4, DDP_FLOAT32, DDP_SUM, lane.options(), nullptr),
            DDP_ERROR_ARGUMENT, {"out", "host"}));
        EXPECT_TRUE(fails_with(
            sum_on(lane, comm, reinterpret_cast<float *>(reinterpret_cast<char *>(values) + 1), 2),
            DDP_ERROR_ARGUMENT, {"aligned"}));
        ddp_call_options options = *lane.options();
        options.device_index = 63;
        EXPECT_TRUE(fails_with(ddp_barrier(comm, &options, nullptr), DDP_ERROR_ARGUMENT, {"63"}));

        const Group group(comm);
        options = *lane.options();
        options.group = group;
        REQUIRE_OK(ddp_barrier(comm, &options, nullptr));
        EXPECT_TRUE(fails_with(ddp_barrier(comm, group.options(), nullptr), DDP_ERROR_ARGUMENT,
                               {"same device and stream"}));
        EXPECT_EQ(group.submit(), DDP_ERROR_ARGUMENT);
        if (!is_staged()) {
            EXPECT_TRUE(fails_with(ddp_recv(comm, values, 4, DDP_FLOAT32, DDP_ANY_RANK, 0, nullptr,
                                            lane.options(), nullptr),
                                   DDP_ERROR_UNSUPPORTED, {"a tag above 0"}));
        }
        expect_usable_on(lane, comm);
    });
}

// The survivors are inside the driver, where only the watch can help them.
TEST_P(DeviceFailures, AKilledRankReleasesTheOthersStreams) {
    run(
        [](OwnedComm &comm, Lane &lane, int rank) {
            expect_usable_on(lane, comm);
            float *values = lane.floats(3, 1);
            REQUIRE_OK(barrier(comm));
            if (rank == 1) {
                sleep_seconds(0.1);
                raise(SIGKILL);
            }
            const ddp_status status = sum_on(lane, comm, values, 3);
            lane.synchronize();
            EXPECT_TRUE(fails_with(settled(comm, status), DDP_ERROR_PEER_LOST, {rank_name(1)}));
            const OwnedComm survivors = [&] {
                ddp_comm *shrunk = nullptr;
                REQUIRE_OK(ddp_comm_shrink(comm, 0, 0, &shrunk, nullptr));
                return OwnedComm(shrunk);
            }();
            expect_usable_on(lane, survivors);
        },
        {.killed = {1}});
}

TEST_P(DeviceFailures, CallsThatDifferAreAborted) {
    run([](OwnedComm &comm, Lane &lane, int rank) {
        expect_usable_on(lane, comm);
        const ddp_status status = sum_on(lane, comm, lane.floats(900, 1), rank == 1 ? 900 : 3);
        lane.synchronize();
        EXPECT_TRUE(fails_with(settled(comm, status), DDP_ERROR_MISMATCH,
                               {rank_name(1), "900 float32 values with sum on a GPU"}));
    });
}

TEST_P(DeviceFailures, CountsThatOnlyTwoRanksKnowAreCompared) {
    run([](OwnedComm &comm, Lane &lane, int rank) {
        const size_t counts[] = {2, 2, 2};
        const ddp_status status =
            ddp_gatherv(comm, lane.floats(3, 1), rank == 1 ? 3 : 2, lane.floats(6, 0), counts,
                        nullptr, DDP_FLOAT32, 0, lane.options(), nullptr);
        EXPECT_TRUE(fails_with(status == DDP_OK ? barrier(comm) : status, DDP_ERROR_MISMATCH,
                               {rank_name(1), "sends 3 float32 values"}));
    });
}

TEST_P(DeviceFailures, ALateRankIsNamed) {
    const Latch timed_out(size() - 1);
    run([&](OwnedComm &comm, Lane &lane, int rank) {
        expect_usable_on(lane, comm);
        if (rank == 1) return timed_out.wait();
        const ddp_call_options options = with_timeout(lane, 0.2);
        EXPECT_TRUE(fails_with(settled(comm, ddp_barrier(comm, &options, nullptr)),
                               DDP_ERROR_TIMEOUT, {rank_name(1), "has not arrived"}));
        timed_out.count_down();
    });
}

TEST(DeviceWatch, ARankThatDiesAfterItsCallIsNamed) {
    run_way("nccl",
            [](OwnedComm &comm, Lane &lane, int rank) {
                expect_usable_on(lane, comm);
                float *values = lane.floats(3, 1);
                if (rank == 1) lane.hold();
                REQUIRE_OK(sum_on(lane, comm, values, 3));
                barrier(comm);
                if (rank == 1) raise(SIGKILL);
                lane.synchronize();
                EXPECT_TRUE(fails_with(ddp_comm_synchronize(comm), DDP_ERROR_PEER_LOST,
                                       {"allreduce #", rank_name(1), "was killed"}));
            },
            {.killed = {1}});
}

TEST(DeviceWatch, AStuckStreamTimesOut) {
    const Latch timed_out;
    run_way("nccl", [&](OwnedComm &comm, Lane &lane, int rank) {
        expect_usable_on(lane, comm);
        float *values = lane.floats(3, 1);
        if (rank == 1) lane.hold();
        const ddp_call_options options = with_timeout(lane, rank == 0 ? 0.3 : 0);
        REQUIRE_OK(ddp_allreduce(comm, values, values, 3, DDP_FLOAT32, DDP_SUM, &options, nullptr));
        if (rank == 1) {
            timed_out.wait();
            lane.release();
        }
        const ddp_status status = ddp_comm_synchronize(comm);
        if (rank == 1) return;
        EXPECT_TRUE(fails_with(status, DDP_ERROR_TIMEOUT, {"has not finished it within 0.3 s"}));
        timed_out.count_down();
    });
}

TEST(DeviceWatch, ASendFailsOnceItsReceiverHasLeft) {
    run_way("nccl", [](OwnedComm &comm, Lane &lane, int rank) {
        expect_usable_on(lane, comm);
        if (rank == 1) return;
        const ddp_status status =
            ddp_send(comm, lane.floats(3, 1), 3, DDP_FLOAT32, 1, 0, lane.options(), nullptr);
        EXPECT_TRUE(fails_with(settled(comm, status), DDP_ERROR_PEER_LOST, {rank_name(1)}));
    });
}

TEST(DeviceWatch, AMessageFromAGpuIsNotTakenForOneFromTheHost) {
    run_way("nccl", [](OwnedComm &comm, Lane &lane, int rank) {
        expect_usable_on(lane, comm);
        float got[3];
        const ddp_status status =
            rank == 0
                ? ddp_send(comm, lane.floats(3, 1), 3, DDP_FLOAT32, 1, 0, lane.options(), nullptr)
                : ddp_recv(comm, got, 3, DDP_FLOAT32, 0, 0, nullptr, nullptr, nullptr);
        EXPECT_TRUE(fails_with(settled(comm, status), DDP_ERROR_MISMATCH, {"through NCCL"}));
    });
}

// Attached, but NCCL connects only in the first collective, which blocks the host.
TEST(DeviceWatch, ARankThatDiesBeforeNcclHasConnectedIsNamed) {
    run_way("nccl",
            [](OwnedComm &comm, Lane &lane, int rank) {
                const ddp_status attached = ddp_comm_attach_device(comm, DDP_DEVICE_CUDA, 0);
                barrier(comm);
                if (rank == 1) raise(SIGKILL);
                REQUIRE_OK(attached);
                EXPECT_TRUE(fails_with(settled(comm, sum_on(lane, comm, lane.floats(3, 1), 3)),
                                       DDP_ERROR_PEER_LOST, {rank_name(1)}));
            },
            {.killed = {1}});
}

TEST(DoubledFailures, ARankThatDiesInNcclsInitIsNamed) {
    run_way("three",
            [](OwnedComm &comm, Lane &, int rank) {
                if (rank == 2) NCCL_DOUBLE(before_init)([] { raise(SIGKILL); });
                EXPECT_TRUE(fails_with(ddp_comm_attach_device(comm, DDP_DEVICE_CUDA, 0),
                                       DDP_ERROR_PEER_LOST, {rank_name(2)}));
                comm.destroy();
                EXPECT_EQ(NCCL_DOUBLE(count)().communicators, 0);
            },
            {.killed = {2}});
}

TEST(DoubledFailures, NcclsErrorReachesEveryRankInItsOwnWords) {
    run_way("nccl", [](OwnedComm &comm, Lane &lane, int rank) {
        expect_usable_on(lane, comm);
        if (rank == 1) NCCL_DOUBLE(break)(2, "No space left in /dev/shm");
        EXPECT_TRUE(fails_with(settled(comm, sum_on(lane, comm, lane.floats(3, 1), 3)),
                               DDP_ERROR_DEVICE,
                               {rank_name(1), "No space left in /dev/shm", "Enlarge /dev/shm"}));
        EXPECT_EQ(NCCL_DOUBLE(count)().aborts, 1);
    });
}

TEST(DoubledFailures, AFaultedDeviceFailsEveryRank) {
    run_way("nccl", [](OwnedComm &comm, Lane &lane, int rank) {
        expect_usable_on(lane, comm);
        float *values = lane.floats(3, 1);
        if (rank == 1) lane.hold();
        REQUIRE_OK(sum_on(lane, comm, values, 3));
        if (rank == 1) cuda_double_fault(0);
        EXPECT_TRUE(fails_with(ddp_comm_synchronize(comm), DDP_ERROR_DEVICE, {rank_name(1)}));
    });
}

TEST(DoubledFailures, DifferentVersionsOfNcclAreNamed) {
    run_way(
        "nccl",
        [](OwnedComm &comm, Lane &, int) {
            EXPECT_TRUE(fails_with(ddp_comm_attach_device(comm, DDP_DEVICE_CUDA, 0),
                                   DDP_ERROR_MISMATCH, {"NCCL 2.", "2.30.1", "2.28.9"}));
        },
        {}, [](int rank) { setenv("NCCL_DOUBLE_VERSION", rank ? "23001" : "22809", 1); });
}

TEST(DoubledFailures, ACapturingStreamAndAnotherGpuAreRefused) {
    run_way("nccl", [](OwnedComm &comm, Lane &lane, int) {
        expect_usable_on(lane, comm);
        float *values = lane.floats(3, 1);
        cuda_double_set_capturing(0, lane.stream(), true);
        EXPECT_TRUE(fails_with(sum_on(lane, comm, values, 3), DDP_ERROR_UNSUPPORTED, {"graph"}));
        cuda_double_set_capturing(0, lane.stream(), false);
        auto *elsewhere = static_cast<float *>(cuda_double_allocate(1, 12));
        EXPECT_TRUE(fails_with(sum_on(lane, comm, elsewhere, 3), DDP_ERROR_ARGUMENT, {"device 1"}));
        cuda_double_free(elsewhere);
        EXPECT_TRUE(fails_with(ddp_comm_attach_device(comm, DDP_DEVICE_CUDA, 1), DDP_ERROR_ARGUMENT,
                               {"this communicator uses CUDA device 0"}));
        expect_usable_on(lane, comm);
    });
}

} // namespace
