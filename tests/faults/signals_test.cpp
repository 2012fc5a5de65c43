// Signals that interrupt system calls, and those that suspend a whole job.
#include <sys/time.h>
#include <unistd.h>

#include <csignal>
#include <utility>

#include "core/trial.h"
#include "faults/own_create.h"

namespace {

class Signals : public LayoutTest {};
INSTANTIATE_LAYOUTS(Signals, "aaa", "aab");

volatile sig_atomic_t interruptions;

TEST_P(Signals, ThatInterruptEverySystemCallChangeNothing) {
    run_processes(size(), [](int rank) {
        simulate_layout(GetParam());
        struct sigaction action{}; // without SA_RESTART
        action.sa_handler = [](int) { interruptions = interruptions + 1; };
        sigaction(SIGALRM, &action, nullptr);
        const itimerval often = {{0, 200}, {0, 200}};
        setitimer(ITIMER_REAL, &often, nullptr);
        for (int cycle = 0; cycle < 2; cycle++) {
            // The others wait meanwhile, and that must not use up their time any faster.
            if (rank == cycle) sleep_seconds(0.05);
            const OwnedComm comm = create();
            const Buffer large(comm, 20 << 20, true);
            if (rank == cycle) sleep_seconds(0.1);
            run_every_kind(comm, 1 << 20, cycle);
        }
        const itimerval never = {};
        setitimer(ITIMER_REAL, &never, nullptr);
        EXPECT_GT(interruptions, 100);
    });
}

// All stop, and wake one by one after longer than both the timeout and the heartbeat.
void suspend(const Latch &have_stopped, int rank) {
    stop_while([&] {
        have_stopped.count_down();
        have_stopped.wait();
        sleep_seconds(3.2 + 0.05 * rank);
    });
}

TEST_P(Signals, AJobSuspendedForLongerThanItsTimeoutGoesOn) {
    const Latch are_waiting(size() - 1), have_stopped(size());
    run_processes(size(), [&](int rank) {
        simulate_layout(GetParam());
        setenv("LIBDDP_TIMEOUT", "3", 1);
        setenv("LIBDDP_HEARTBEAT", "1", 1);
        const OwnedComm comm = create();
        run_every_kind(comm, 1000, 1);
        const bool is_last = rank == size() - 1;
        const Bytes sent = pattern(rank, 3 << 20);
        Bytes got(sent.size());
        Trial trial(comm, {ALLREDUCE, 500000});
        Pending pending;
        const auto submit = [&] {
            REQUIRE_OK(trial.submit(nullptr, pending.add()));
            REQUIRE_OK(send_bytes(comm, sent, (rank + 1) % size(), 0, pending.add()));
            REQUIRE_OK(recv_bytes(comm, got, (rank + size() - 1) % size(), 0, pending.add()));
        };
        if (!is_last) {
            submit();
            sleep_seconds(0.1);
            are_waiting.count_down();
        }
        are_waiting.wait();
        suspend(have_stopped, rank);
        if (is_last) submit();
        pending.expect_all();
        trial.check();
        EXPECT_TRUE(got == pattern((rank + size() - 1) % size(), got.size()));
    });
}

TEST_P(Signals, ALossSaysIfThisRankHasJustBeenStopped) {
    const int last = size() - 1;
    for (const bool stops : {false, true}) {
        const Latch have_joined(size()), may_end;
        const auto let_others_end = [&] {
            may_end.count_down();
            sleep_seconds(2.1);
        };
        run_processes(size(), [&](int rank) {
            simulate_layout(GetParam());
            setenv("LIBDDP_TIMEOUT", "4", 1);
            const OwnedComm comm = create();
            have_joined.count_down();
            if (rank != last) {
                may_end.wait();
                _exit(0);
            }
            have_joined.wait();
            stops ? stop_while(let_others_end) : let_others_end();
            ASSERT_EQ(ddp_barrier(comm, nullptr, nullptr), DDP_ERROR_PEER_LOST);
            EXPECT_EQ(contains(ddp_last_error(), rank_name(last) + " itself did not run"), stops)
                << ddp_last_error();
        });
    }
}

TEST(Suspension, WhileJoiningIsNotHeldAgainstALateRank) {
    const Latch have_stopped(3);
    run_processes(3, [&](int rank) {
        simulate_hosts(2);
        std::function<void()> once = [&] { suspend(have_stopped, rank); };
        auto options = sized<ddp_comm_options>();
        options.timeout_seconds = 3;
        options.interrupted_user = &once;
        options.interrupted = [](void *user) {
            const auto action = std::exchange(*static_cast<std::function<void()> *>(user), nullptr);
            if (action) action();
            return 0;
        };
        if (rank == 2) options.interrupted(&once);
        expect_usable(Comm(&options));
    });
}

} // namespace
