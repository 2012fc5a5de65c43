// Child processes, such as a data loader's workers, while operations are in flight.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "core/trial.h"
#include "support/census.h"

namespace {

int status_of(pid_t child) {
    int status = -1;
    waitpid(child, &status, 0);
    return status;
}

pid_t spawn(const char *program, const char *argument) {
    const char *arguments[] = {program, argument, nullptr};
    pid_t child = -1;
    EXPECT_EQ(
        posix_spawnp(&child, program, nullptr, nullptr, const_cast<char **>(arguments), environ),
        0);
    return child;
}

class Fork : public LayoutTest {};
INSTANTIATE_LAYOUTS(Fork, "aaa", "abc", "aab");

TEST_P(Fork, NoKindOfChildDisturbsOperationsInFlight) {
    enum { ENDS_AT_ONCE, RUNS_EXIT_HANDLERS, SCRIBBLES, CLOSES_ALL, EXECS, SPAWNS, KINDS };
    run([](OwnedComm &comm, int) {
        constexpr size_t count = 300000;
        Buffer buffer(comm, 4 * count, true);
        auto *values = buffer.data<float>();
        for (int round = 0; round < 3 * KINDS; round++) {
            Trial trial(comm, any_plan(2 << 20, size(), round));
            std::fill_n(values, count, 1);
            Pending pending;
            REQUIRE_OK(trial.submit(nullptr, pending.add()));
            REQUIRE_OK(sum(comm, values, count, pending.add()));
            const int kind = round % KINDS;
            const pid_t child = kind == SPAWNS ? spawn("true", nullptr) : fork();
            if (child == 0) {
                if (kind == SCRIBBLES) std::fill_n(values, count, -1);
                for (int fd = 3; kind == CLOSES_ALL && fd < 100; fd++) close(fd);
                if (kind == EXECS) execlp("true", "true", nullptr);
                // LeakSanitizer would miss the stacks of the parent's other threads.
                if (kind == RUNS_EXIT_HANDLERS && !is_sanitized) exit(0);
                _exit(ddp_comm_destroy(comm) == DDP_ERROR_FORKED ? 0 : 1);
            }
            pending.expect_all();
            trial.check();
            EXPECT_EQ(std::count(values, values + count, size()), static_cast<long>(count));
            EXPECT_EQ(status_of(child), 0) << kind;
        }
    });
}

TEST_P(Fork, ChildrenDoNotKeepAKilledParentLookingAlive) {
    const int victim = size() - 1;
    const Latch have_submitted(size() - 1);
    const Shared<std::array<pid_t, 2>> children;
    const auto body = [&](OwnedComm &comm, int rank) {
        run_every_kind(comm, 100000, 1);
        Trial trial(comm, {ALLTOALL, 2000000});
        // Shorter than the heartbeat, which would find the death too.
        const ddp_call_options options = timeout_option(15);
        ddp_work *first = nullptr, *second = nullptr;
        REQUIRE_OK(trial.submit(&options, &first));
        if (rank == victim) {
            have_submitted.wait();
            const pid_t forked = fork();
            if (forked == 0) _exit(static_cast<int>(sleep(60)));
            *children = {forked, spawn("sleep", "60")};
            raise(SIGKILL);
        }
        REQUIRE_OK(ddp_barrier(comm, &options, &second));
        have_submitted.count_down();
        wait_and_release(first);
        EXPECT_TRUE(fails_with(wait_and_release(second), DDP_ERROR_PEER_LOST, {rank_name(victim)}));
    };
    run(body, {/*killed=*/{victim}});
    for (const pid_t child : *children) EXPECT_TRUE(child > 0 && kill(child, SIGKILL) == 0);
}

#ifndef __SANITIZE_THREAD__ // which lets no child of several threads start another
// UCX's thread is not in the child, and its event set is still the parent's.
void start_jobs_in_children(int rank, const std::string &transport) {
    simulate_hosts(1);
    setenv("LIBDDP_TRANSPORT", transport.c_str(), 1);
    const OwnedComm comm = create();
    const std::string job = getenv("LIBDDP_JOB");
    for (const int host_ranks : {2, 1}) {
        const pid_t child = fork();
        if (child == 0) {
            setenv("LIBDDP_JOB", (job + "-" + std::to_string(host_ranks)).c_str(), 1);
            setenv("LIBDDP_TIMEOUT", "10", 1);
            simulate_hosts(host_ranks);
            ddp_comm *own = nullptr;
            const ddp_status status = ddp_comm_create(nullptr, &own);
            if (host_ranks == 1 && transport == "ucx") {
                EXPECT_TRUE(fails_with(status, DDP_ERROR_FORKED, {"UCX", "spawn"}));
            } else {
                EXPECT_EQ(status == DDP_OK ? barrier(own) : status, DDP_OK);
            }
            _exit(0);
        }
        EXPECT_EQ(status_of(child), 0) << rank;
        expect_usable(comm);
    }
}

TEST(ForkedChild, MayStartAJobOfItsOwnButNotOverItsParentsUcx) {
    for (const char *transport : {"tcp", "ucx"})
        run_processes(2, [&](int rank) { start_jobs_in_children(rank, transport); });
}
#endif

} // namespace
