// What is particular to meeting at an address or in a store.
#include <sys/socket.h>
#include <unistd.h>

#include "control/joining.h"
#include "control/pretend.h"

namespace {

TEST(Address, MayBeIPv4OrIPv6OrAName) {
    const Port four;
    const Port six(true);
    std::vector<std::string> addresses = {four.address(),
                                          "localhost:" + std::to_string(four.number())};
    // Where IPv6 is switched off, the brackets at least are exercised.
    addresses.push_back(six.number() ? six.address()
                                     : "[127.0.0.1]:" + std::to_string(four.number()));
    for (const std::string &address : addresses) {
        run_processes(
            3, [&](int rank) { expect_join(rank, 3, at(address.c_str(), rank, 3)); },
            without_launcher());
    }
}

TEST(Address, ComesFromTheVariableUnlessAnOptionGivesIt) {
    const Port port;
    run_processes(2, [&](int rank) {
        setenv("LIBDDP_ADDRESS", rank == 0 ? port.address() : "malformed", 1);
        ddp_comm_options options{};
        if (rank == 1) options.address = port.address();
        expect_join(rank, 2, options);
    });
}

TEST(Address, IsFreeAgainAfterTheJoin) {
    const Port port;
    run_processes(2, [&](int rank) {
        expect_join(rank, 2, at(port.address(), rank, 2));
        if (rank == 1) {
            EXPECT_EQ(listen(port.fd(), 1), 0);
        }
    });
}

TEST(Address, MalformedOnesAreRefused) {
    run_processes(1, [](int) {
        const std::string too_long = std::string(300, 'a') + ":1";
        for (const char *text : {"", "host", "host:", ":80", "host:0", "host:65536", "host:-1",
                                 "host:8o", "::1:80", "[::1]", "[::1:80", "[]:80", "[name]:80",
                                 "a b:80", "tcp://host:80", "a\nb:80", too_long.c_str()}) {
            SCOPED_TRACE(text);
            expect_failure(try_join(at(text, 0, 1)), DDP_ERROR_ARGUMENT, {"host:port"});
            if (!*text) continue;
            setenv("LIBDDP_ADDRESS", text, 1);
            const Outcome outcome = try_join();
            expect_failure(outcome, DDP_ERROR_SETTING, {"LIBDDP_ADDRESS", "host:port"});
            EXPECT_FALSE(contains(outcome.message, "\n"));
        }
    });
}

TEST(Address, ANameThatResolvesLateIsWaitedFor) {
    const Port port;
    const std::string address = "late.test:" + std::to_string(port.number());
    run_processes(2, [&](int rank) {
        pretend_failed_look_ups(1 + rank);
        expect_join(rank, 2, at(address.c_str(), rank, 2));
    });
}

TEST(Address, LookUpsObeyTheDeadlineAndInterruption) {
    run_processes(1, [](int) {
        pretend_failed_look_ups(1000);
        std::function<bool()> at_once = [] { return true; };
        expect_failure(try_join(with_ticks(at("stuck.test:1", 1, 2), at_once)),
                       DDP_ERROR_INTERRUPTED, {});
        setenv("LIBDDP_TIMEOUT", "0.1", 1);
        expect_failure(try_join(at("late.test:1", 1, 2)), DDP_ERROR_TIMEOUT,
                       {"\"late.test\" did not resolve"});
        expect_failure(try_join(at("stuck.test:1", 1, 2)), DDP_ERROR_TIMEOUT, {"no answer"});
    });
}

TEST(Address, AnUnreachableOneIsNamed) {
    const Port port;
    run_processes(1, [&](int) {
        setenv("LIBDDP_TIMEOUT", "0.1", 1);
        expect_failure(try_join(at(port.address(), 1, 2)), DDP_ERROR_TIMEOUT,
                       {"rank 0 never came", port.address(), "unreachable: Connection refused"});
    });
}

TEST(Address, APortTakenByASilentProgramIsNamed) {
    const Port port;
    ASSERT_EQ(listen(port.fd(), 64), 0);
    run_processes(2, [&](int rank) {
        if (rank == 1) setenv("LIBDDP_TIMEOUT", "0.3", 1);
        expect_failure(try_join(at(port.address(), rank, 2)),
                       rank == 0 ? DDP_ERROR_SYSTEM : DDP_ERROR_TIMEOUT, {port.address(), "taken"});
    });
}

TEST(Address, APortTakenByAProgramThatAnswersFailsAtOnce) {
    const Port port;
    ASSERT_EQ(listen(port.fd(), 64), 0);
    const Latch failed(2);
    run_processes(3, [&](int rank) {
        if (rank == 2) {
            for (int i = 0; i < 2; i++) dprintf(accept(port.fd(), nullptr, nullptr), "400 Bad\n");
            failed.wait();
            return;
        }
        expect_failure(try_join(at(port.address(), rank, 2)), DDP_ERROR_SYSTEM,
                       {port.address(), "taken by a program that is not libddp"});
        failed.count_down();
    });
}

void expect_second_job_refused(bool with_tokens) {
    const Port port;
    const Latch refused(2);
    run_processes(4, [&](int process) {
        const int rank = process % 2;
        setenv("LIBDDP_JOB", process < 2 ? "first" : "second", 1);
        if (with_tokens) setenv("LIBDDP_TOKEN", process < 2 ? "one" : "two", 1);
        if (process == 1) refused.wait();
        if (process < 2) return expect_join(rank, 2, at(port.address(), rank, 2));
        close(port.connect_when_listening());
        expect_failure(try_join(at(port.address(), rank, 2)), DDP_ERROR_SYSTEM,
                       {port.address(), "taken by another job"});
        refused.count_down();
    });
}

TEST(Address, ASecondJobIsToldThatItIsTakenAndTheFirstGoesOn) {
    expect_second_job_refused(false);
    expect_second_job_refused(true);
}

TEST(Store, GarbageInItIsHarmless) {
    const FolderStore store;
    for (const std::string &junk : {std::string(), std::string("junk"), std::string(99999, 'x')}) {
        store.set("libddp/location/0", junk);
        run_processes(3, [&](int rank) {
            sleep_seconds(rank == 1 ? 0 : 0.03 + 0.05 * rank);
            expect_join(rank, 3, in(store.callbacks(), rank, 3));
        });
    }
}

TEST(Store, WinsOverTheAddressAndTakesRanksFromTheLauncher) {
    const FolderStore store;
    run_processes(2, [&](int rank) {
        ddp_comm_options options{};
        options.store = store.callbacks();
        options.address = "malformed";
        expect_join(rank, 2, options);
    });
    std::string value;
    EXPECT_TRUE(store.get("libddp/location/0", value));
}

TEST(Store, NeedsNoLauncherVariableWhenGivenRankAndSize) {
    const FolderStore store;
    run_processes(2, [&](int rank) {
        set_variables({{"RANK", "junk"}, {"LIBDDP_JOB", std::to_string(rank)}});
        expect_join(rank, 2, in(store.callbacks(), rank, 2));
    });
}

TEST(Store, AFailingOrNullFunctionIsNamed) {
    const FolderStore store;
    run_processes(1, [&](int) {
        ddp_store broken = *store.callbacks();
        broken.set = [](void *, const char *, const void *, size_t) { return ddp_status{77}; };
        expect_failure(try_join(in(&broken, 0, 2)), DDP_ERROR_SYSTEM, {"set function", "77"});
        broken.get = [](void *, const char *, void *, size_t, size_t *) { return ddp_status{78}; };
        expect_failure(try_join(in(&broken, 1, 2)), DDP_ERROR_SYSTEM, {"get function", "78"});
        broken.get = nullptr;
        expect_failure(try_join(in(&broken, 0, 1)), DDP_ERROR_ARGUMENT, {"get function is null"});
        broken.set = nullptr;
        expect_failure(try_join(in(&broken, 0, 1)), DDP_ERROR_ARGUMENT, {"set function is null"});
    });
}

} // namespace
