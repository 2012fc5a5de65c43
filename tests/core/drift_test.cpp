// Parameters that differ between the ranks, and requests to stop.
#include <csignal>

#include "core/layouts.h"

namespace {

ddp_status run_step(const Set &set) {
    REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
    return ddp_buckets_finish(set, nullptr);
}

struct Model {
    std::vector<std::vector<float>> parameters{
        std::vector<float>(3, 1), std::vector<float>(5000, 2), std::vector<float>(7, 3)};
    Set set;

    explicit Model(ddp_comm *comm) : set(comm, {3, 5000, 7}) {
        for (int i = 0; i < 3; i++)
            REQUIRE_OK(ddp_buckets_watch(set, i, parameters[i].data(), 4 * parameters[i].size()));
    }
};

class Drift : public LayoutTest {};
INSTANTIATE_LAYOUTS(Drift, "aaa", "abb");

TEST_P(Drift, OneBitAnywhereIsFoundInTimeAndNamesTheRankAndTheTensor) {
    run([](OwnedComm &origin, int rank) {
        // Tensor 1 has three samples, and its turn in every third step.
        for (const auto &[element, step] : {std::pair{0, 2}, {2048, 5}, {4999, 8}}) {
            const OwnedComm comm = duplicate(origin);
            const int odd = step == 5 ? 0 : 2;
            Model model(comm);
            if (rank == odd) model.parameters[1][element] = 2.0000002F;
            for (int i = 1; i < step; i++) {
                EXPECT_EQ(ddp_buckets_next_watched(model.set), (i - 1) % 3);
                REQUIRE_OK(run_step(model.set));
            }
            REQUIRE_OK(barrier(origin));
            EXPECT_TRUE(fails_with(run_step(model.set), DDP_ERROR_MISMATCH,
                                   {"step " + std::to_string(step),
                                    "tensor 1 (\"t1\") has other values on " + rank_name(odd)}));
            EXPECT_EQ(failure_report(comm).rank, odd);
        }
    });
}

TEST(DriftSetting, ARankThatDoesNotWatchOrHasTheCheckOffIsNotCompared) {
    run_processes(3, [](int rank) {
        if (rank == 1) setenv("LIBDDP_DRIFT_CHECK", "off", 1);
        const Comm comm;
        Model model(comm);
        model.parameters[0][0] = static_cast<float>(rank);
        if (rank == 2) REQUIRE_OK(ddp_buckets_watch(model.set, 0, nullptr, 12));
        EXPECT_EQ(ddp_buckets_next_watched(model.set), rank == 1 ? -1 : 0);
        for (int step = 0; step < 4; step++) REQUIRE_OK(run_step(model.set));
        EXPECT_EQ(ddp_buckets_watch(model.set, 3, nullptr, 0), DDP_ERROR_ARGUMENT);
    });
}

TEST_P(Drift, TheFullCheckNamesTheFirstDifferenceAndPoisonsNothing) {
    run([](OwnedComm &comm, int rank) {
        std::vector<Bytes> data;
        std::vector<std::string> names;
        for (size_t i = 0; i < 11; i++) {
            data.push_back(pattern(i, i * 37));
            names.push_back("p" + std::to_string(i));
        }
        std::vector<ddp_tensor> tensors(data.size(), sized<ddp_tensor>());
        for (size_t i = 0; i < data.size(); i++)
            tensors[i] = {sizeof(ddp_tensor), names[i].c_str(), data[i].size(),
                          DDP_UINT8,          DDP_DEVICE_HOST,  data[i].data()};
        REQUIRE_OK(ddp_check_replicas(comm, tensors.data(), tensors.size()));
        REQUIRE_OK(ddp_check_replicas(comm, nullptr, 0));
        EXPECT_TRUE(fails_with(ddp_check_replicas(comm, tensors.data(), rank == 1 ? 3 : 4),
                               DDP_ERROR_MISMATCH, {"rank 1 (", "gave 3 tensors", "gave 4."}));
        // First one tensor differs, then it and later ones, and then an earlier one too.
        for (const auto &[i, first] :
             {std::pair<size_t, size_t>{4, 4}, {10, 4}, {5, 4}, {3, 3}, {1, 1}}) {
            if (rank == 0) data[i][i * i * 7 % data[i].size()] ^= 0x80;
            EXPECT_TRUE(fails_with(ddp_check_replicas(comm, tensors.data(), tensors.size()),
                                   DDP_ERROR_MISMATCH,
                                   {"(\"" + names[first] + "\") has other values on rank 0 ("}));
        }
        tensors[2].data = nullptr;
        EXPECT_TRUE(fails_with(ddp_check_replicas(comm, tensors.data(), 3), DDP_ERROR_ARGUMENT,
                               {"data is null"}));
        expect_usable(comm);
    });
}

class Stop : public LayoutTest {};
INSTANTIATE_LAYOUTS(Stop, "aaa", "abb");

ddp_comm *signalled;

TEST_P(Stop, ASignalInMidStepReachesAllRanksAtThatStepAndOnce) {
    run([](OwnedComm &comm, int rank) {
        signalled = comm;
        signal(SIGUSR1, [](int) { ddp_comm_request_stop(signalled); });
        const Set set(comm, {10});
        for (int step = 1; step <= 6; step++) {
            REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
            if ((step == 2 && rank == 2) || (step == 4 && rank > 0)) raise(SIGUSR1);
            // A cancelled step has no result, so the next one carries the request.
            if (step == 4 && rank == 0) REQUIRE_OK(ddp_buckets_cancel(set, nullptr));
            if (step == 4 && rank > 0) EXPECT_EQ(ddp_buckets_finish(set, nullptr), DDP_CANCELLED);
            if (step == 4) continue;
            REQUIRE_OK(ddp_buckets_finish(set, nullptr));
            EXPECT_EQ(Set::result(set).should_stop, step == 2 || step == 5);
            EXPECT_EQ(Set::result(set).stop_rank, step == 2 ? 2 : step == 5 ? 1 : -1);
        }
    });
}

TEST_P(Stop, ALoopWithoutBucketsAsks) {
    run([](OwnedComm &comm, int rank) {
        for (const int asking : {-1, 2, -1, 0}) {
            if (rank == asking) ddp_comm_request_stop(comm);
            int32_t requester = 7;
            REQUIRE_OK(ddp_comm_should_stop(comm, &requester));
            EXPECT_EQ(requester, asking);
        }
    });
}

} // namespace
