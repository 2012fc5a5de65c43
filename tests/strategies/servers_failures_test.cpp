// Servers and workers that die or stall, and set-ups that cannot work.
#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "strategies/servers.h"
#include "support/captured_log.h"

namespace {

struct Mode {
    const char *name, *layout;
    ddp_strategy strategy;
    int32_t staleness;
};

std::ostream &operator<<(std::ostream &out, const Mode &mode) { return out << mode.name; }

ddp_status take_a_step(const Set &set, ddp_strategy strategy) {
    const ddp_optimizer plain = sgd(1);
    ddp_status status = ddp_buckets_begin(set, 1, 1, 1);
    if (status == DDP_OK) status = ddp_buckets_finish(set, nullptr);
    if (status != DDP_OK || strategy == DDP_STRATEGY_BYTEPS) return status;
    return ddp_buckets_update(set, &plain, 1, nullptr, nullptr);
}

ddp_status train_until_it_fails(const Set &set, ddp_strategy strategy) {
    ddp_status status = DDP_OK;
    while (status == DDP_OK) status = take_a_step(set, strategy);
    return status;
}

class ServerFault : public testing::TestWithParam<Mode> {
  protected:
    // The fault strikes server 1 while the ranks train.
    static void expect_all_to_hear(int signal, ddp_status status, const std::string &what) {
        const Mode mode = GetParam();
        const Servers servers(2);
        const Latch are_training(ranks_in(mode.layout));
        run_layout(mode.layout, [&](OwnedComm &comm, int rank) {
            const CapturedLog log;
            const Set set(comm, {100000, 300}, servers.options(mode.strategy, mode.staleness));
            REQUIRE_OK(take_a_step(set, mode.strategy));
            are_training.count_down();
            are_training.wait();
            if (rank == 0) kill(servers.pids[1], signal);
            EXPECT_TRUE(fails_with(train_until_it_fails(set, mode.strategy), status,
                                   {"server 1 (" + servers.addresses[1],
                                    "pid " + std::to_string(servers.pids[1]), what}));
            EXPECT_EQ(failure_report(comm).rank, -1);
        });
    }
};

INSTANTIATE_TEST_SUITE_P(Modes, ServerFault,
                         testing::Values(Mode{"synchronous", "aaa", DDP_STRATEGY_PARAMETER_SERVER,
                                              0},
                                         Mode{"bounded", "ab", DDP_STRATEGY_PARAMETER_SERVER, 2},
                                         Mode{"byteps", "aabc", DDP_STRATEGY_BYTEPS, 0}),
                         testing::PrintToStringParamName());

TEST_P(ServerFault, AKilledServerIsNamedToEveryWorker) {
    expect_all_to_hear(SIGKILL, DDP_ERROR_PEER_LOST, "has exited or was killed");
}

TEST_P(ServerFault, AStoppedServerIsNamedToEveryWorker) {
    expect_all_to_hear(SIGTERM, DDP_ERROR_PEER_LOST, "");
}

void run_with_short_timeout(int size, int host_ranks,
                            const std::function<void(ddp_comm *, int rank)> &body) {
    const Latch have_started(size);
    run_processes(size, [&](int rank) {
        simulate_hosts(host_ranks);
        setenv("LIBDDP_TIMEOUT", "3", 1);
        setenv("LIBDDP_LATE_WARNING", "1", 1);
        have_started.count_down();
        have_started.wait();
        const Comm comm;
        body(comm, rank);
    });
}

TEST(ServerFaults, ASuspendedServerIsNamedInAWarningAndAtTheTimeout) {
    const Servers servers(2);
    run_with_short_timeout(3, 2, [&](ddp_comm *comm, int rank) {
        const CapturedLog log;
        const Set set(comm, {400000}, servers.options(DDP_STRATEGY_BYTEPS));
        REQUIRE_OK(take_a_step(set, DDP_STRATEGY_BYTEPS));
        if (rank == 0) kill(servers.pids[0], SIGSTOP);
        const std::string server = "server 0 (" + servers.addresses[0];
        EXPECT_TRUE(fails_with(train_until_it_fails(set, DDP_STRATEGY_BYTEPS), DDP_ERROR_TIMEOUT,
                               {server, "has not answered within 3 s"}));
        EXPECT_PRED2(contains, log.text(), server);
    });
}

// While the server is suspended, the victim passes a bucket's gate but cannot push all of it.
TEST(ServerFaults, AWorkerThatDiesInMidPushIsNamedToTheOthers) {
    for (const Mode &mode : {Mode{"", "aaa", DDP_STRATEGY_PARAMETER_SERVER, 0},
                             Mode{"", "aab", DDP_STRATEGY_BYTEPS, 0}}) {
        const Servers servers(2);
        const Latch are_in_step(ranks_in(mode.layout));
        run_layout(mode.layout,
                   [&](OwnedComm &comm, int rank) {
                       const pid_t victim = gather_values(comm, getpid())[1];
                       const Set set(comm, {3000000}, servers.options(mode.strategy));
                       if (rank == 0) servers.suspend(0);
                       REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
                       ddp_work *step = nullptr;
                       REQUIRE_OK(ddp_buckets_finish(set, &step));
                       are_in_step.count_down();
                       if (rank == 1) pause();
                       if (rank == 0) {
                           are_in_step.wait();
                           ddp_work_wait(step, 0.3);
                           kill(victim, SIGKILL);
                           kill(servers.pids[0], SIGCONT);
                       }
                       EXPECT_TRUE(
                           fails_with(wait_and_release(step), DDP_ERROR_PEER_LOST, {"rank 1 ("}));
                   },
                   {{1}});
    }
}

TEST(ServerFaults, DestroyingInMidStepWaitsForNoServer) {
    const Servers servers(1);
    const Latch are_in_step(2);
    run_layout("aa", [&](OwnedComm &comm, int rank) {
        Set set(comm, {3000000}, servers.options(DDP_STRATEGY_PARAMETER_SERVER));
        if (rank == 0) servers.suspend(0);
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        ddp_work *step = nullptr;
        REQUIRE_OK(ddp_buckets_finish(set, &step));
        are_in_step.count_down();
        are_in_step.wait();
        ddp_work_wait(step, 0.1);
        if (rank == 0) comm.destroy();
        EXPECT_TRUE(fails_with(wait_and_release(step), DDP_ERROR_ABORTED, {"rank 0 ("}));
    });
}

// ---- Before the first step ----

ddp_status try_to_commit(ddp_comm *comm, const ddp_buckets_options &options) {
    ddp_buckets *set = nullptr;
    ddp_status status = ddp_buckets_create(comm, &options, &set);
    if (status == DDP_OK) status = Set::declare(set, "t", 100, DDP_FLOAT32);
    if (status == DDP_OK) status = ddp_buckets_commit(set);
    ddp_buckets_destroy(set);
    return status;
}

ddp_buckets_options served_by(const char *servers) {
    ddp_buckets_options options = parameter_server();
    options.servers = servers;
    return options;
}

TEST(ServerSetUps, ThoseThatCannotWorkAreRefusedAndHarmNothing) {
    const Servers guarded(1, "the servers' token");
    run_layout("aa", [&](OwnedComm &comm, int rank) {
        const auto is_refused = [&](const ddp_buckets_options &options, ddp_status status,
                                    const std::string &words) {
            return fails_with(try_to_commit(comm, options), status, {words});
        };
        EXPECT_TRUE(is_refused(parameter_server(0, -1), DDP_ERROR_SETTING, "there is no server"));
        EXPECT_TRUE(is_refused(parameter_server(0, 3), DDP_ERROR_SETTING, "more ranks"));
        EXPECT_TRUE(
            is_refused(parameter_server(0, 1 + rank), DDP_ERROR_MISMATCH, "rank 1 and rank 0"));
        EXPECT_TRUE(is_refused(parameter_server(0, -2), DDP_ERROR_ARGUMENT, "shared_servers"));
        for (const char *list : {"node", "node:0", "@", "a:1,,b:2", "a:1, b:2", "@a\nb", "::1:80"})
            EXPECT_TRUE(is_refused(served_by(list), DDP_ERROR_ARGUMENT, "host:port")) << list;
        EXPECT_TRUE(
            is_refused(served_by(guarded.list.c_str()), DDP_ERROR_MISMATCH, "LIBDDP_TOKEN"));
        ddp_buckets_options options = with_strategy(DDP_STRATEGY_BYTEPS);
        options.compression = DDP_BFLOAT16;
        EXPECT_TRUE(is_refused(options, DDP_ERROR_UNSUPPORTED, "compression"));
        options = parameter_server();
        options.device_type = DDP_DEVICE_CUDA;
        EXPECT_TRUE(is_refused(options, DDP_ERROR_UNSUPPORTED, "on the host"));

        setenv("LIBDDP_SHARED_SERVERS", "0", 1);
        EXPECT_TRUE(is_refused(with_strategy(DDP_STRATEGY_BYTEPS), DDP_ERROR_SETTING, "no server"));
        setenv("LIBDDP_SERVERS", "nowhere", 1);
        EXPECT_TRUE(is_refused(parameter_server(), DDP_ERROR_SETTING, "LIBDDP_SERVERS has"));
        unsetenv("LIBDDP_SERVERS");

        const Set set(comm, {100}, parameter_server(0, 1));
        REQUIRE_OK(take_a_step(set, DDP_STRATEGY_PARAMETER_SERVER));
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        REQUIRE_OK(ddp_buckets_finish(set, nullptr));
        EXPECT_TRUE(fails_with(ddp_buckets_update(set, nullptr, 0, nullptr, nullptr),
                               DDP_ERROR_ARGUMENT, {"built-in"}));
        expect_usable(comm);
    });
    EXPECT_EQ(guarded.load(0).served_sets, 0U);
}

TEST(ServerSetUps, AServerMayStartLateButNotNever) {
    const std::string name = "@late-" + std::to_string(getpid());
    run_with_short_timeout(2, 1, [&](ddp_comm *comm, int rank) {
        const CapturedLog log;
        EXPECT_TRUE(fails_with(try_to_commit(comm, served_by(name.c_str())), DDP_ERROR_TIMEOUT,
                               {"server 0 (" + name, "ddp serve"}));
        ddp_server *server = nullptr;
        std::thread starter([&] {
            sleep_seconds(0.1);
            auto options = sized<ddp_server_options>();
            options.address = name.c_str();
            if (rank == 0) EXPECT_EQ(ddp_server_create(&options, &server), DDP_OK);
        });
        EXPECT_EQ(try_to_commit(comm, served_by(name.c_str())), DDP_OK) << ddp_last_error();
        starter.join();
        REQUIRE_OK(barrier(comm));
        ddp_server_destroy(server);
    });
}

TEST(ServerSetUps, StrangersAndEarlierSetsLeaveNothingBehind) {
    const Servers servers(1, "shared by all");
    sockaddr_in port{
        AF_INET, htons(std::stoi(servers.list.substr(10))), {htonl(INADDR_LOOPBACK)}, {}};
    std::vector<int> strangers;
    for (size_t bytes : {0, 3, 16, 5000}) {
        strangers.push_back(socket(AF_INET, SOCK_STREAM, 0));
        ASSERT_EQ(connect(strangers.back(), reinterpret_cast<sockaddr *>(&port), sizeof port), 0);
        send(strangers.back(), pattern(bytes, bytes).data(), bytes, MSG_NOSIGNAL);
    }
    run_processes(2, [&](int) {
        auto with_token = sized<ddp_comm_options>();
        with_token.token = "shared by all";
        const Comm comm(&with_token);
        ddp_buckets_options options = servers.options(DDP_STRATEGY_PARAMETER_SERVER);
        options.shared_servers = 2;
        for (size_t count : {0, 1, 1000}) {
            const Set set(comm, std::vector<size_t>(count > 0, count), options);
            REQUIRE_OK(take_a_step(set, options.strategy));
        }
    });
    for (int stranger : strangers) close(stranger);
    while (servers.load(0).open_sets > 0) continue;
    EXPECT_EQ(servers.load(0).served_sets, 3U);
}

TEST(ServerSetUps, AServerSaysWhyItCannotListen) {
    const Servers taken(2);
    auto options = sized<ddp_server_options>();
    ddp_server *server = nullptr;
    for (const std::string &address : taken.addresses) {
        options.address = address.c_str();
        EXPECT_TRUE(fails_with(ddp_server_create(&options, &server), DDP_ERROR_SYSTEM,
                               {address, "another"}));
    }
    options.address = "no port";
    EXPECT_TRUE(fails_with(ddp_server_create(&options, &server), DDP_ERROR_ARGUMENT, {"@name"}));
    EXPECT_EQ(ddp_server_create(nullptr, nullptr), DDP_ERROR_ARGUMENT);
    EXPECT_EQ(ddp_server_get_load(nullptr, nullptr), DDP_ERROR_ARGUMENT);
    EXPECT_STREQ(ddp_server_address(server), "");

    REQUIRE_OK(ddp_server_create(nullptr, &server));
    const pid_t child = fork();
    if (child == 0) _exit(ddp_server_destroy(server));
    int status = 0;
    waitpid(child, &status, 0);
    EXPECT_EQ(WEXITSTATUS(status), DDP_ERROR_FORKED);
    EXPECT_EQ(ddp_server_destroy(server), DDP_OK);
}

} // namespace
