// Ranks that are gone or late are found and described, also by ranks that do not wait for them.
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <mutex>

#include "core/layouts.h"

namespace {

class Watch : public LayoutTest {};
INSTANTIATE_LAYOUTS(Watch, "aaaaa", "abcde", "aabbc");

// Every rank that would talk to the victim is busy, and stays so until rank 0 has its error.
TEST_P(Watch, AKillOrAnEarlyEndReachesARankThatWaitsForOthers) {
    enum { KILLED, DESTROYS, EXITS };
    for (const int how : {KILLED, DESTROYS, EXITS}) {
        const Latch are_ready(size());
        const Latch has_noticed;
        const auto body = [&](OwnedComm &comm, int rank) {
            const int64_t pid = gather_values(comm, getpid())[3];
            are_ready.count_down();
            are_ready.wait();
            if (rank == 3 && how == KILLED) raise(SIGKILL);
            if (rank == 3 && how == EXITS) exit_without_destroying();
            if (rank == 3) return;
            if (rank != 0) has_noticed.wait();
            const ddp_call_options options = timeout_option(30);
            EXPECT_TRUE(fails_with(ddp_barrier(comm, &options, nullptr), DDP_ERROR_PEER_LOST,
                                   {"rank 3 (", "pid " + std::to_string(pid)}));
            if (rank == 0) has_noticed.count_down();
        };
        SCOPED_TRACE(how);
        run(body, {how == KILLED ? std::set<int>{3} : std::set<int>{}});
    }
}

// Ranks 0 and 1 keep each other busy, and rank 2 waits for a rank that is alive.
TEST_P(Watch, AKillEndsTheMessagesOfRanksThatNeverTalkedToIt) {
    const Latch have_noticed(3);
    const auto body = [&](OwnedComm &origin, int rank) {
        const OwnedComm pair = split(origin, rank / 2, 0);
        const OwnedComm comm = duplicate(origin);
        REQUIRE_OK(barrier(origin));
        if (rank == 4) raise(SIGKILL);
        Bytes word(1);
        ddp_status status = rank == 2 ? recv_bytes(comm, word, 3, 0) : DDP_OK;
        for (int turn = rank; rank < 2 && status == DDP_OK; turn++)
            status = turn % 2 ? recv_bytes(comm, word, 1 - rank, 0)
                              : send_bytes(comm, word, 1 - rank, 0);
        if (rank < 3) EXPECT_TRUE(fails_with(status, DDP_ERROR_PEER_LOST, {"rank 4 (", "killed"}));
        if (rank < 3) have_noticed.count_down();
        have_noticed.wait();
        expect_usable(pair);
    };
    run(body, {/*killed=*/{4}});
}

TEST_P(Watch, ARankThatExitsWithoutDestroyingLeavesTheOthersTheirMessages) {
    run([](OwnedComm &comm, int rank) {
        REQUIRE_OK(barrier(comm));
        if (rank >= 2) exit_without_destroying();
        Bytes word(1);
        if (rank == 0) sleep_seconds(1.5);
        REQUIRE_OK(rank == 0 ? send_bytes(comm, word, 1, 0) : recv_bytes(comm, word, 0, 0));
    });
}

TEST_P(Watch, TheTimeoutSaysWhatEachLateRankIsDoing) {
    const Latch is_stopped;
    const Latch has_failed;
    run([&](OwnedComm &comm, int rank) {
        const OwnedComm other = duplicate(comm);
        const ddp_call_options labelled = label_option("epoch");
        REQUIRE_OK(ddp_barrier(comm, &labelled, nullptr));
        Bytes word(1);
        if (rank == 1) {
            stop_while([&] {
                is_stopped.count_down();
                has_failed.wait();
            });
        }
        if (rank == 2) REQUIRE_OK(recv_bytes(other, word, 0, 0));
        if (rank != 0) return has_failed.wait();
        is_stopped.wait();
        const ddp_call_options options = timeout_option(1);
        EXPECT_TRUE(
            fails_with(ddp_barrier(comm, &options, nullptr), DDP_ERROR_TIMEOUT,
                       {"barrier #3: ranks 1-4, the first", "within 1 s.", "Rank 1: not running",
                        "Rank 2: in recv from rank 0 on derived communicator 1.",
                        "Ranks 3-4: last finished barrier #2 \"epoch\"."}));
        REQUIRE_OK(send_bytes(other, word, 2, 0));
        has_failed.count_down();
    });
}

std::mutex log_lock;
std::vector<std::string> logged;

void keep_log() {
    ddp_set_log_callback(
        [](void *, ddp_log_level, const char *message) {
            const std::lock_guard<std::mutex> held(log_lock);
            logged.emplace_back(message);
        },
        nullptr);
}

// As in a block that rank 0 runs first, which outlasts the timeout and the heartbeat.
TEST(Heartbeat, AStoppedRankOnAnotherHostIsLateAndGetsOneWarning) {
    for (const bool is_message : {false, true}) {
        run_processes(2, [&](int rank) {
            simulate_hosts(1);
            setenv("LIBDDP_HEARTBEAT", "0.4", 1);
            setenv("LIBDDP_LATE_WARNING", "0.6", 1);
            keep_log();
            const OwnedComm comm = create();
            expect_usable(comm);
            if (rank == 0) stop_while([] { sleep_seconds(1.5); });
            const ddp_call_options options = timeout_option(INFINITY);
            char word = 0;
            if (!is_message) REQUIRE_OK(ddp_barrier(comm, &options, nullptr));
            if (is_message && rank == 0)
                REQUIRE_OK(ddp_send(comm, &word, 1, DDP_UINT8, 1, 0, &options, nullptr));
            if (is_message && rank == 1)
                REQUIRE_OK(ddp_recv(comm, &word, 1, DDP_UINT8, 0, 0, nullptr, &options, nullptr));
            const std::lock_guard<std::mutex> held(log_lock);
            if (rank == 0) return;
            ASSERT_EQ(logged.size(), 1U);
            for (const char *part :
                 {"rank 0 (", "after 0.6 s.", "Rank 0: not running", "as long as"})
                EXPECT_PRED2(contains, logged[0], part);
        });
    }
}

} // namespace
