// The survivors of a failure agree on a new communicator.
#include <unistd.h>

#include <csignal>
#include <thread>

#include "core/layouts.h"
#include "core/oracle.h"

namespace {

std::vector<int> members_of(ddp_comm *comm) {
    std::vector<int> members(ddp_comm_size(comm));
    for (int rank = 0; rank < ddp_comm_size(comm); rank++)
        members[rank] = ddp_comm_job_rank(comm, rank);
    return members;
}

std::vector<int> all_but(int size, const std::set<int> &missing) {
    std::vector<int> ranks;
    for (int rank = 0; rank < size; rank++) {
        if (!missing.count(rank)) ranks.push_back(rank);
    }
    return ranks;
}

OwnedComm shrink(ddp_comm *comm, int64_t progress = 0, double timeout = 0,
                 int32_t *furthest = nullptr) {
    ddp_comm *shrunk = nullptr;
    REQUIRE_OK(ddp_comm_shrink(comm, progress, timeout, &shrunk, furthest));
    return OwnedComm(shrunk);
}

void expect_excluded(ddp_comm *comm, double timeout, const std::string &why) {
    ddp_comm *shrunk = comm;
    EXPECT_TRUE(
        fails_with(ddp_comm_shrink(comm, 0, timeout, &shrunk, nullptr), DDP_ERROR_EXCLUDED, {why}));
    EXPECT_EQ(shrunk, nullptr);
}

class Shrink : public LayoutTest {};
INSTANTIATE_LAYOUTS(Shrink, "aaaaa", "abcde", "aabbc");

// Also where most ranks have died, as long as that is known.
TEST_P(Shrink, TheSurvivorsAgreeOnWhoTheyAreAndWhoIsFurthestAhead) {
    for (const std::set<int> &victims : {std::set<int>{0}, {4}, {0, 1, 3}, {0, 1, 2, 3}}) {
        const Latch are_ready(size());
        const auto body = [&](OwnedComm &comm, int rank) {
            expect_usable(comm);
            are_ready.count_down();
            are_ready.wait();
            if (victims.count(rank)) raise(SIGKILL);
            EXPECT_EQ(barrier(comm), DDP_ERROR_PEER_LOST);
            int32_t furthest = -1;
            const OwnedComm shrunk = shrink(comm, rank == 2 || rank == 3 ? 8 : 7, 0, &furthest);
            comm.destroy();
            EXPECT_EQ(members_of(shrunk), all_but(size(), victims));
            EXPECT_EQ(ddp_comm_job_rank(shrunk, ddp_comm_rank(shrunk)), rank);
            EXPECT_EQ(ddp_comm_job_rank(shrunk, furthest), victims.count(2) ? 4 : 2);
            expect_usable(shrunk);
        };
        run(body, {victims});
    }
}

TEST_P(Shrink, ItPoisonsAHealthyCommunicatorAndWaitsForABusyRank) {
    run([](OwnedComm &comm, int rank) {
        if (rank != 3)
            EXPECT_TRUE(fails_with(barrier(comm), DDP_ERROR_ABORTED, {"rank 3", "shrink"}));
        if (rank == 0 || rank == 2) sleep_seconds(0.3);
        if (rank == 1) ddp_comm_request_stop(comm);
        const OwnedComm shrunk = shrink(comm);
        EXPECT_EQ(members_of(shrunk), all_but(size(), {}));
        int32_t requester = -1;
        REQUIRE_OK(ddp_comm_should_stop(shrunk, &requester));
        EXPECT_EQ(requester, 1);
        ddp_comm *again = nullptr;
        EXPECT_TRUE(fails_with(ddp_comm_shrink(comm, 0, 0, &again, nullptr), DDP_ERROR_STATE,
                               {"shrunk before"}));
    });
}

// By the time it wakes, all the others have exited, and it would be a majority of one.
TEST_P(Shrink, ARankThatWasLeftOutIsToldSoEvenAfterTheOthersHaveEnded) {
    const int stopped = std::string(GetParam()) == "abcde" ? 3 : 0;
    const Latch is_stopped;
    const Latch have_ended(size() - 1);
    run([&](OwnedComm &comm, int rank) {
        expect_usable(comm);
        if (rank == stopped) {
            stop_while([&] {
                is_stopped.count_down();
                have_ended.wait();
            });
            expect_excluded(comm, 0, "4 of 5 ranks went on without " + rank_name(stopped));
            return;
        }
        is_stopped.wait();
        OwnedComm shrunk = shrink(comm, 0, 0.1);
        EXPECT_EQ(members_of(shrunk), all_but(size(), {stopped}));
        expect_usable(shrunk);
        shrunk.destroy();
        comm.destroy();
        have_ended.count_down();
    });
}

TEST(ShrinkRefusal, HalfOfTheRanksDoNotGoOn) {
    const Latch has_given_up;
    const Latch have_finished(2);
    run_layout("ab", [&](OwnedComm &comm, int rank) {
        if (rank == 1) has_given_up.wait();
        expect_excluded(comm, 0.1, "no majority among the 2 ranks");
        if (rank == 0) has_given_up.count_down();
        have_finished.count_down();
        have_finished.wait();
    });
}

TEST(ShrinkRefusal, BadArgumentsChangeNothing) {
    run_layout("aa", [](OwnedComm &comm, int) {
        ddp_comm *shrunk = nullptr;
        EXPECT_TRUE(fails_with(ddp_comm_shrink(comm, 0, 0, nullptr, nullptr), DDP_ERROR_ARGUMENT,
                               {"shrunk"}));
        EXPECT_TRUE(fails_with(ddp_comm_shrink(comm, 0, -1, &shrunk, nullptr), DDP_ERROR_ARGUMENT,
                               {"timeout"}));
        EXPECT_EQ(ddp_comm_job_rank(comm, 2), -1);
        expect_usable(comm);
    });
}

// Each step adds the mean of a gradient that is the same on all ranks, so the end is known.
struct Training {
    static constexpr int64_t steps = 60;
    int64_t state[2] = {0, 0}; // the step, and the parameter

    ddp_status resume(ddp_comm *comm, int32_t furthest, const std::function<void()> &before_step) {
        int64_t theirs[2];
        ddp_status status =
            ddp_broadcast(comm, state, theirs, 2, DDP_INT64, furthest, nullptr, nullptr);
        if (status == DDP_OK) std::copy_n(theirs, 2, state);
        while (status == DDP_OK && state[0] < steps) {
            before_step();
            std::vector<int64_t> gradient(3000, state[0] * state[0]);
            status = ddp_allreduce(comm, gradient.data(), gradient.data(), gradient.size(),
                                   DDP_INT64, DDP_AVG, nullptr, nullptr);
            if (status == DDP_OK) state[1] += gradient.back();
            state[0] += status == DDP_OK;
        }
        return status;
    }
};

// The second and third kill come at seeded moments within the shrink that the first one causes.
TEST_P(Shrink, TrainingEndsRightAlthoughMoreRanksDieMeanwhile) {
    for (uint64_t seed = 0; seed < 5; seed++) {
        const int first = static_cast<int>(seed);
        const std::set<int> victims = {first, first == 0 ? 1 : 0, first == 4 ? 1 : 4};
        const auto body = [&](OwnedComm &origin, int rank) {
            Training training;
            const auto die_in_turn = [&] {
                if (rank == first && training.state[0] == 10) raise(SIGKILL);
                if (victims.count(rank) && training.state[0] == 50) pause();
            };
            std::vector<OwnedComm> comms;
            ddp_comm *comm = origin;
            for (int32_t furthest = 0; training.resume(comm, furthest, die_in_turn) != DDP_OK;) {
                if (victims.count(rank) && comms.empty()) {
                    std::thread([=] {
                        usleep(oracle::random_bits(seed, rank, 0) % (seed % 2 ? 3000 : 80000));
                        kill(getpid(), SIGKILL);
                    }).detach();
                }
                const int64_t progress = training.state[0];
                comm = comms.emplace_back(shrink(comm, progress, 0, &furthest));
            }
            EXPECT_EQ(members_of(comm), all_but(size(), victims));
            EXPECT_EQ(training.state[1], 59 * 60 * 119 / 6);
        };
        SCOPED_TRACE(seed);
        run(body, {victims});
    }
}

} // namespace
