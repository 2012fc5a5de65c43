// What holds for each of the three ways in.
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <random>
#include <thread>

#include "control/joining.h"
#include "control/pretend.h"

extern "C" {
#include "base/log.h"
}

namespace {

enum class Way { launcher, address, store };

class Join : public testing::TestWithParam<Way> {
  protected:
    ddp_comm_options options(int rank, int size) const {
        ddp_comm_options made = as_rank(rank, size);
        if (GetParam() == Way::address) made.address = port_.address();
        if (GetParam() == Way::store) made.store = store_.callbacks();
        return made;
    }

    void join_among_strays(rlim_t open_files, const char *token = "") const;

  private:
    Port port_;
    FolderStore store_;
};

void limit_open_files(rlim_t most) {
    const rlimit limit{most, most};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
}

int connect_locally(const std::string &name) {
    sockaddr_un to{AF_UNIX, {}};
    name.copy(to.sun_path + 1, name.size());
    const int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    const socklen_t length = offsetof(sockaddr_un, sun_path) + 1 + name.size();
    EXPECT_EQ(connect(fd, reinterpret_cast<sockaddr *>(&to), length), 0);
    return fd;
}

std::string stray_bytes(int kind, std::mt19937 &random) {
    using namespace std::string_literals;
    const std::string magic = "\x89libddp\n";
    std::string noise(1 + random() % 6000, '\0');
    for (char &byte : noise) byte = static_cast<char>(random());
    const std::vector<std::string> kinds = {
        "",
        magic.substr(0, 3),
        "GET / HTTP/1.1\r\n\r\n",
        noise,
        magic + "\1\0\0\0\xff\xff\xff\xff"s + noise,           // a greeting of 4 GiB
        magic + "\1\0\0\0\x40\0\0\0half"s,                     // one that never ends
        magic + "\1\0\0\0\2\0\0\0ab"s,                         // one that is too short
        magic + "\1\0\0\0\x24\0\0\0"s + std::string(36, '\0'), // another job's, whole
        magic + "\2\0\0\0\x08\0\0\0\x09\0\0\0\0\0\0\0"s,       // a failure, from nobody
    };
    return kinds[kind % kinds.size()];
}

double cpu_seconds() { return static_cast<double>(clock()) / CLOCKS_PER_SEC; }

TEST_P(Join, EveryRankGetsEveryOthersMemory) {
    for (const int size : {1, 2, 3, 33, 34, 64}) {
        run_processes(size, [&](int rank) { expect_join(rank, size, options(rank, size)); });
    }
}

TEST_P(Join, RanksStartInAnyOrder) {
    for (const int last : {0, 2}) {
        run_processes(3, [&](int rank) {
            if (rank == last) sleep_seconds(0.15);
            expect_join(rank, 3, options(rank, 3));
        });
    }
}

TEST_P(Join, RanksRaceAheadIntoTheNextJoin) {
    run_processes(4, [&](int process) {
        for (int round = 0; round < 40 && !HasFailure(); round++) {
            const int rank = (process + round / 4) % 4; // rank 0 moves between the processes
            expect_join(rank, 4, options(rank, 4), round);
        }
    });
}

TEST_P(Join, WorksAfterAJoinThatFailedOnOneRankOnly) {
    const Latch failed;
    run_processes(2, [&](int rank) {
        if (rank == 1) {
            setenv("LIBDDP_TIMEOUT", "0.05", 1);
            expect_failure(try_join(options(1, 2)), DDP_ERROR_TIMEOUT, {"rank 0 never came"});
            setenv("LIBDDP_TIMEOUT", "60", 1);
            failed.count_down();
        }
        failed.wait();
        expect_join(rank, 2, options(rank, 2));
    });
}

TEST_P(Join, ALateRankHearsOfAFailureAndAnEarlyOneHearsOnlyOnce) {
    const Latch failed;
    run_processes(3, [&](int rank) {
        if (rank == 2) {
            failed.wait();
            sleep_seconds(0.05); // rank 1 is in its next join meanwhile
        }
        const Outcome outcome = try_join(options(rank, rank == 1 ? 2 : 3));
        if (rank == 1) failed.count_down();
        expect_failure(outcome, DDP_ERROR_MISMATCH,
                       {"rank 1 (", "world size of 2, rank 0 has 3", "same size"});
        expect_join(rank, 3, options(rank, 3));
    });
}

TEST_P(Join, RanksBeyondRankZerosSizeHearOfIt) {
    run_processes(4, [&](int rank) {
        expect_failure(try_join(options(rank, rank == 0 ? 2 : 4)), DDP_ERROR_MISMATCH,
                       {"world size of 4, rank 0 has 2"});
    });
}

TEST_P(Join, TheTimeoutListsMissingRanksEverywhere) {
    for (const int impatient : {0, 2}) {
        const SharedInt root;
        const Latch started(3);
        run_processes(3, [&](int rank) {
            if (rank == 0) root.set(getpid());
            started.count_down();
            started.wait();
            if (rank == 2 && impatient == 2) wait_until_gathered(root.wait(), 1);
            if (rank == impatient) setenv("LIBDDP_TIMEOUT", "1", 1);
            expect_failure(try_join(options(rank, 6)), DDP_ERROR_TIMEOUT,
                           {"ranks 3-5 of 6 never came", "LIBDDP_TIMEOUT"});
        });
    }
}

TEST_P(Join, OneWarningNamesTheLateRankAndWaitingIsCheap) {
    const Latch warned(2);
    const SharedInt root;
    run_processes(3, [&](int rank) {
        static std::vector<std::string> warnings;
        if (rank == 0) root.set(getpid());
        if (rank == 1) wait_for_listener(root.wait());
        if (rank == 2) {
            warned.wait();
            sleep_seconds(0.2);
        } else {
            setenv("LIBDDP_LATE_WARNING", "0.5", 1);
        }
        log_set_callback(
            [](void *latch, ddp_log_level, const char *message) {
                warnings.emplace_back(message);
                static_cast<const Latch *>(latch)->count_down();
            },
            const_cast<Latch *>(&warned));
        const double before = cpu_seconds();
        expect_join(rank, 3, options(rank, 3));
        if (rank == 2) return;
        EXPECT_LT(cpu_seconds() - before, 0.15);
        ASSERT_EQ(warnings.size(), 1U);
        EXPECT_PRED2(contains, warnings[0], "waiting for rank 2 ");
    });
}

TEST_P(Join, InterruptionEndsTheWaitForRankZero) {
    run_processes(1, [&](int) {
        int ticks = 0;
        std::function<bool()> on_tick = [&] { return ++ticks == 2; };
        expect_failure(try_join(with_ticks(options(1, 2), on_tick)), DDP_ERROR_INTERRUPTED, {});
        EXPECT_EQ(ticks, 2);
    });
}

TEST_P(Join, InterruptionReachesEveryRank) {
    for (const int interrupted : {0, 1}) {
        const SharedInt root;
        run_processes(3, [&](int rank) {
            if (rank == 0) root.set(getpid());
            std::function<bool()> on_tick = [&] {
                return rank == interrupted && has_gathered(root.wait(), 2);
            };
            const Outcome outcome = try_join(with_ticks(options(rank, 4), on_tick));
            const std::string who = "rank " + std::to_string(interrupted) + " (";
            expect_failure(outcome, DDP_ERROR_INTERRUPTED, {rank == interrupted ? "" : who});
        });
    }
}

TEST_P(Join, ADeathIsNoticedAlthoughAForkedChildLivesOn) {
    for (const int victim : {0, 1}) {
        const SharedInt root;
        const Latch noticed(2);
        ProcessOptions expected;
        expected.killed = {victim};
        const auto body = [&](int rank) {
            if (rank == 0) root.set(getpid());
            std::function<bool()> on_tick = [&] {
                if (rank != victim || !has_gathered(root.wait(), 2)) return false;
                if (fork() != 0) raise(SIGKILL);
                alarm(100);
                noticed.wait();
                _exit(0);
            };
            expect_failure(try_join(with_ticks(options(rank, 4), on_tick)), DDP_ERROR_PEER_LOST,
                           {"rank " + std::to_string(victim), "exited"});
            noticed.count_down();
        };
        run_processes(3, body, expected);
    }
}

TEST_P(Join, AStoppedRankIsNamed) {
    const SharedInt root;
    const SharedInt stopped;
    const Latch done(2);
    run_processes(3, [&](int rank) {
        if (rank == 0) root.set(getpid());
        std::function<bool()> on_tick = [&] {
            if (rank == 1 && has_gathered(root.wait(), 1)) {
                stopped.set(1);
                done.wait();
            }
            return false;
        };
        if (rank == 2) {
            stopped.wait();
            setenv("LIBDDP_TIMEOUT", "0.5", 1);
        }
        expect_failure(try_join(with_ticks(options(rank, 3), on_tick)), DDP_ERROR_TIMEOUT,
                       {"rank 1 of 3 stopped answering"});
        done.count_down();
    });
}

TEST_P(Join, ADuplicateRankFailsEveryRank) {
    for (const int twice : {0, 1}) {
        const SharedInt root;
        run_processes(3, [&](int process) {
            if (process == 0) root.set(getpid());
            if (process == 2) wait_until_gathered(root.wait(), 1);
            const int rank = process == 2 ? twice : process;
            expect_failure(try_join(options(rank, 3)), DDP_ERROR_MISMATCH,
                           {"both claim to be rank " + std::to_string(twice), "is taken"});
        });
    }
}

TEST_P(Join, SurvivesSignalsAndForksOfOtherThreads) {
    const Latch done(3);
    run_processes(3, [&](int rank) {
        struct sigaction action{};
        action.sa_handler = [](int) {};
        sigaction(SIGUSR1, &action, nullptr);
        std::atomic<bool> stop{false};
        std::vector<pid_t> children;
        std::thread disturber([&, joiner = pthread_self()] {
            for (int i = 0; !stop; i++) {
                pthread_kill(joiner, SIGUSR1);
                if (i % 4 == 0 && children.size() < 20) {
                    children.push_back(fork());
                    if (children.back() == 0) {
                        alarm(100);
                        done.wait();
                        _exit(0);
                    }
                }
                sleep_seconds(0.0003);
            }
        });
        for (int round = 0; round < 30; round++) expect_join(rank, 3, options(rank, 3), round);
        stop = true;
        disturber.join();
        done.count_down();
        for (const pid_t child : children) waitpid(child, nullptr, 0);
    });
}

void Join::join_among_strays(rlim_t open_files, const char *token) const {
    const SharedInt root;
    const Latch pestered;
    const Latch joined(2);
    run_processes(3, [&](int rank) {
        if (rank == 0) root.set(getpid());
        if (rank == 0) limit_open_files(open_files);
        setenv("LIBDDP_TOKEN", token, 1);
        if (rank == 1) pestered.wait();
        if (rank < 2) {
            expect_join(rank, 2, options(rank, 2));
            joined.count_down();
            return;
        }
        const std::string name = wait_for_listener(root.wait());
        std::mt19937 random(7);
        for (int i = 0; i < 200; i++) { // more than rank 0 has room for
            const bool by_tcp = GetParam() == Way::address && i % 2;
            const int fd = by_tcp ? port_.connect_when_listening() : connect_locally(name);
            const std::string bytes = stray_bytes(i / 2, random);
            send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL);
            if (i % 7 == 0) close(fd);
        }
        pestered.count_down();
        joined.wait();
    });
}

TEST_P(Join, StrayConnectionsAreHarmless) { join_among_strays(256); }

TEST_P(Join, StrayConnectionsDoNotUseUpTheDescriptors) { join_among_strays(24); }

TEST_P(Join, StrayConnectionsAreHarmlessWithAToken) { join_among_strays(24, "secret"); }

// Without a token, each of these strangers would end the join, or take the seat of rank 1.
TEST_P(Join, OnlyTheTokenLetsARankIn) {
    struct Stranger {
        int rank, size;
        const char *token, *cause;
    };
    const std::vector<Stranger> strangers = {{1, 2, "", "this rank has none"},
                                             {1, 2, "secreT", "has another token"},
                                             {1, 9, "secret ", "has another token"},
                                             {0, 2, "", "this rank has none"}};
    for (const int machine : {0, 1}) {
        if (machine == 1 && GetParam() == Way::launcher) continue;
        const SharedInt root;
        const Latch refused;
        run_processes(3, [&](int process) {
            set_variables({{"LIBDDP_TOKEN", "secret"}, {"LIBDDP_INTERFACE", "lo"}});
            if (process > 0) pretend_machine(machine);
            if (process == 1) refused.wait();
            std::function<bool()> on_tick = [&] {
                if (process == 0) root.set(1);
                return false;
            };
            if (process < 2)
                return expect_join(process, 2, with_ticks(options(process, 2), on_tick));
            root.wait();
            for (const Stranger &stranger : strangers) {
                // It would write to the store, which no token guards.
                if (machine == 1 && stranger.rank == 0 && GetParam() == Way::store) continue;
                setenv("LIBDDP_TOKEN", stranger.token, 1);
                expect_failure(try_join(options(stranger.rank, stranger.size)), DDP_ERROR_MISMATCH,
                               {stranger.cause, "LIBDDP_TOKEN"});
            }
            refused.count_down();
        });
    }
}

TEST_P(Join, ARankWithATokenJoinsNoRankZeroWithout) {
    run_processes(2, [&](int rank) {
        if (rank == 1) {
            setenv("LIBDDP_TOKEN", "secret", 1);
            expect_failure(try_join(options(1, 2)), DDP_ERROR_MISMATCH, {"has no token"});
            unsetenv("LIBDDP_TOKEN");
        }
        expect_join(rank, 2, options(rank, 2));
    });
}

TEST_P(Join, TheTimeoutSaysThatARankLackedTheToken) {
    const Latch started(2);
    run_processes(2, [&](int rank) {
        if (rank == 0) set_variables({{"LIBDDP_TOKEN", "secret"}, {"LIBDDP_TIMEOUT", "1"}});
        started.count_down();
        started.wait();
        expect_failure(try_join(options(rank, 2)), rank ? DDP_ERROR_MISMATCH : DDP_ERROR_TIMEOUT,
                       {"LIBDDP_TOKEN"});
    });
}

TEST_P(Join, NoRankOfAnEarlierGenerationGetsIn) {
    const SharedInt root;
    const Latch refused;
    run_processes(3, [&](int process) {
        setenv("LIBDDP_GENERATION", process == 2 ? "0" : "1", 1);
        if (process == 0) root.set(getpid());
        if (process == 1) refused.wait();
        if (process < 2) return expect_join(process, 2, options(process, 2));
        wait_for_listener(root.wait());
        if (GetParam() == Way::address) {
            expect_failure(try_join(options(1, 2)), DDP_ERROR_SYSTEM, {"LIBDDP_GENERATION"});
        } else {
            setenv("LIBDDP_TIMEOUT", "0.3", 1);
            expect_failure(try_join(options(1, 2)), DDP_ERROR_TIMEOUT, {"rank 0 never came"});
        }
        refused.count_down();
    });
}

TEST_P(Join, ASettingThatChangesResultsMustBeEqual) {
    for (const Variables::value_type &setting :
         Variables{{"LIBDDP_ALGORITHM", "latency"}, {"LIBDDP_BUCKET_BYTES", "4096"}}) {
        run_processes(2, [&](int rank) {
            if (rank == 1) set_variables({setting});
            expect_failure(try_join(options(rank, 2)), DDP_ERROR_MISMATCH,
                           {"rank 1 (", setting.first + "=" + setting.second + ", rank 0 has"});
        });
    }
}

TEST_P(Join, ADifferentVersionFailsEveryRank) {
    const SharedInt root;
    run_processes(3, [&](int rank) {
        if (rank == 0) root.set(getpid());
        if (rank == 2) {
            wait_until_gathered(root.wait(), 1);
            pretend_version(2003004);
        }
        expect_failure(try_join(options(rank, 3)), DDP_ERROR_MISMATCH,
                       {"rank 2 (",
                        "version 2.3.4, rank 0 has " + std::to_string(DDP_VERSION_MAJOR),
                        "same version"});
    });
}

// Where the ranks have a port, the other user's rank counts as a host of its own.
TEST_P(Join, MemoryGoesToNoOtherUser) {
    for (const int suspicious : {0, 1}) {
        run_processes(2, [&](int rank) {
            setenv("LIBDDP_INTERFACE", "lo", 1);
            if (rank == suspicious) pretend_peers_are_another_user();
            if (suspicious == 1 && GetParam() != Way::launcher) {
                EXPECT_EQ(join_as(rank, 2, options(rank, 2)).hosts, (std::vector<int>{0, 1}));
                return;
            }
            if (rank == 0 || suspicious == 0) setenv("LIBDDP_TIMEOUT", "0.7", 1);
            const Outcome outcome = try_join(options(rank, 2));
            if (rank == 1 && suspicious == 1) {
                expect_failure(outcome, DDP_ERROR_SYSTEM, {"another user"});
            } else {
                expect_failure(outcome, DDP_ERROR_TIMEOUT, {"never came"});
            }
        });
    }
}

TEST_P(Join, TooFewDescriptorsNameTheLimitOnEveryRank) {
    for (const int short_of_files : {0, 5}) {
        const Latch started(24);
        run_processes(24, [&](int rank) {
            if (rank == short_of_files) limit_open_files(24);
            started.count_down();
            started.wait();
            expect_failure(try_join(options(rank, 24)), DDP_ERROR_RESOURCE, {"ulimit -n"});
        });
    }
}

std::string name_of(const testing::TestParamInfo<Way> &way) {
    const char *const names[] = {"launcher", "address", "store"};
    return names[static_cast<int>(way.param)];
}

INSTANTIATE_TEST_SUITE_P(Ways, Join, testing::Values(Way::launcher, Way::address, Way::store),
                         name_of);

// 130 ranks are sent 16,770 descriptors. Only root may have more in flight than its limit.
TEST(ManyRanks, JoinUnderAnOrdinaryUsersLimit) {
    run_processes(130, [](int rank) {
        limit_open_files(400);
        if (geteuid() == 0) become_another_user();
        expect_join(rank, 130);
    });
}

} // namespace
