// Dead, late, departed and disagreeing ranks.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <random>
#include <thread>

#include "core/harness.h"

namespace {

ddp_failure failure_of(ddp_comm *comm) {
    auto report = sized<ddp_failure>();
    REQUIRE_OK(ddp_comm_failure(comm, &report));
    return report;
}

// Such as "rank 1 (node, pid 77)". Collective.
std::string name_of(ddp_comm *comm, int rank) {
    int32_t pid = getpid();
    REQUIRE_OK(ddp_broadcast(comm, &pid, &pid, 1, DDP_INT32, rank, nullptr, nullptr));
    char host[256] = "";
    gethostname(host, sizeof host);
    return "rank " + std::to_string(rank) + " (" + host + ", pid " + std::to_string(pid) + ")";
}

struct Disagreement {
    std::function<ddp_status(ddp_comm *, float *)> odd_call;
    const char *shown;
};

TEST(Failure, AnyDisagreementShowsBothSidesOnEveryRank) {
    static constexpr size_t count = 100000;
    const auto reduce = [](size_t used, ddp_dtype dtype, ddp_op op, const char *label = nullptr) {
        return [=](ddp_comm *comm, float *data) {
            auto options = sized<ddp_call_options>();
            options.label = label;
            return ddp_allreduce(comm, data, data, used, dtype, op, &options, nullptr);
        };
    };
    const Disagreement cases[] = {
        {reduce(count - 1, DDP_FLOAT32, DDP_SUM), "99999 float32"},
        {reduce(2, DDP_FLOAT32, DDP_SUM), "of 2 float32"},
        {reduce(0, DDP_FLOAT32, DDP_SUM), "of 0 float32"},
        {reduce(count, DDP_INT32, DDP_SUM), "int32"},
        {reduce(count, DDP_FLOAT32, DDP_MAX), "with max"},
        {reduce(count, DDP_FLOAT32, DDP_SUM, "loss\n%s"), "labelled \"loss?%s\""},
        {[](ddp_comm *comm, float *) { return barrier(comm); }, "called barrier"},
        {[](ddp_comm *comm, float *data) {
             return ddp_broadcast(comm, data, data, count, DDP_FLOAT32, 2, nullptr, nullptr);
         },
         "called broadcast of 100000 float32 values from root 2"},
    };
    for (const Disagreement &each : cases) {
        run_ranks(3, [&](Comm &comm, int rank) {
            const std::string odd = name_of(comm, 0);
            std::vector<float> values(count);
            const ddp_status status =
                rank == 0 ? each.odd_call(comm, values.data()) : sum(comm, values.data(), count);
            EXPECT_TRUE(fails_with(status, DDP_ERROR_MISMATCH,
                                   {"#2", odd, each.shown, "100000 float32 values with sum"}));
            EXPECT_EQ(failure_of(comm).number, 2U);
        });
    }
}

TEST(Failure, RootsMustAgree) {
    run_ranks(3, [](Comm &comm, int rank) {
        float value = 0;
        EXPECT_TRUE(fails_with(ddp_broadcast(comm, &value, &value, 1, DDP_FLOAT32,
                                             rank == 0 ? 0 : 1, nullptr, nullptr),
                               DDP_ERROR_MISMATCH, {"root 0", "root 1"}));
    });
}

TEST(Failure, ADisagreementDoesNotWaitForALateRankWhichLearnsOfItToo) {
    const Latch have_failed(2);
    run_ranks(3, [&](Comm &comm, int rank) {
        float values[2] = {};
        if (rank == 2) {
            have_failed.wait();
            EXPECT_EQ(failure_of(comm).status, DDP_ERROR_MISMATCH);
        }
        EXPECT_TRUE(
            fails_with(sum(comm, values, rank == 1 ? 2 : 1), DDP_ERROR_MISMATCH, {"rank 1"}));
        have_failed.count_down();
    });
}

TEST(Failure, TheFirstErrorCompletesAllWorkAndStays) {
    const Latch have_submitted(2);
    run_ranks(3, [&](Comm &comm, int rank) {
        EXPECT_EQ(failure_of(comm).status, DDP_OK);
        const std::string culprit = name_of(comm, 2);
        std::vector<ddp_work *> works(rank == 2 ? 0 : 5);
        for (ddp_work *&work : works) REQUIRE_OK(ddp_barrier(comm, nullptr, &work));
        if (rank == 2) {
            have_submitted.wait();
            REQUIRE_OK(ddp_comm_abort(comm, "the disk is full"));
        }
        have_submitted.count_down();
        for (ddp_work *work : works) {
            EXPECT_TRUE(fails_with(ddp_work_wait(work, -1), DDP_ERROR_ABORTED, {culprit}));
            ddp_work_release(work);
        }
        REQUIRE_OK(ddp_comm_abort(comm, "a later cause"));
        auto *work = reinterpret_cast<ddp_work *>(&works);
        EXPECT_TRUE(fails_with(ddp_barrier(comm, nullptr, &work), DDP_ERROR_ABORTED,
                               {culprit, "the disk is full"}));
        EXPECT_EQ(work, nullptr);
        EXPECT_EQ(failure_of(comm).rank, 2);
    });
}

TEST(Failure, AKilledRankIsNamedAlthoughItsChildrenLive) {
    const Latch have_noticed(2);
    run_ranks(3,
              [&](Comm &comm, int rank) {
                  const std::string victim = name_of(comm, 1);
                  if (rank == 1) {
                      if (fork() == 0) {
                          alarm(100);
                          have_noticed.wait();
                          _exit(0);
                      }
                      raise(SIGKILL);
                  }
                  EXPECT_TRUE(
                      fails_with(barrier(comm), DDP_ERROR_PEER_LOST, {"barrier #2", victim}));
                  EXPECT_EQ(failure_of(comm).rank, 1);
                  EXPECT_STREQ(failure_of(comm).operation, "barrier");
                  have_noticed.count_down();
              },
              {/*killed=*/{1}});
}

TEST(Failure, ADeathIsNoticedWhileAnotherRankIsLate) {
    const Latch has_noticed;
    run_ranks(3,
              [&](Comm &comm, int rank) {
                  if (rank == 1) has_noticed.wait();
                  if (rank == 2) {
                      ddp_work *work = nullptr;
                      REQUIRE_OK(ddp_barrier(comm, nullptr, &work));
                      ddp_work_wait(work, 0.05);
                      raise(SIGKILL);
                  }
                  EXPECT_TRUE(fails_with(barrier(comm), DDP_ERROR_PEER_LOST, {"rank 2"}));
                  has_noticed.count_down();
              },
              {/*killed=*/{2}});
}

TEST(Failure, AKillAtARandomMomentNeverGivesAWrongResult) {
    for (int seed = 0; seed < 12; seed++) {
        const int victim = seed % 3;
        run_ranks(3,
                  [&](Comm &comm, int rank) {
                      const size_t count = seed % 4 == 0 ? 100 : 200000;
                      Buffer buffer(comm, 4 * count, (seed + rank) % 4 != 1);
                      auto *values = buffer.data<float>();
                      if (rank == victim) {
                          const double delay =
                              static_cast<double>(std::mt19937(seed)() % 20000) * 1e-6;
                          std::thread([delay] {
                              sleep_seconds(delay);
                              kill(getpid(), SIGKILL);
                          }).detach();
                      }
                      ddp_status status = DDP_OK;
                      for (int step = 0; status == DDP_OK; step++) {
                          const auto term = static_cast<float>(step % 1000);
                          std::fill_n(values, count, term);
                          status = sum(comm, values, count);
                          if (status != DDP_OK) break;
                          ASSERT_EQ(std::count(values, values + count, 3 * term),
                                    static_cast<long>(count));
                      }
                      EXPECT_TRUE(fails_with(status, DDP_ERROR_PEER_LOST,
                                             {"rank " + std::to_string(victim)}));
                  },
                  {/*killed=*/{victim}});
    }
}

TEST(Failure, AFastRankMayLeaveFirst) {
    for (const bool destroys : {true, false}) {
        const Latch has_submitted;
        const Latch is_leaving;
        run_ranks(2, [&](Comm &comm, int rank) {
            float value = 1;
            if (rank == 0) {
                has_submitted.wait();
                REQUIRE_OK(sum(comm, &value, 1));
                if (destroys) comm.destroy();
                is_leaving.count_down();
                _exit(0);
            }
            // Stopped with its value published, this rank completes only after the other is gone.
            ddp_work *work = nullptr;
            REQUIRE_OK(sum(comm, &value, 1, &work));
            EXPECT_EQ(ddp_work_wait(work, 0.01), DDP_PENDING);
            stop_while([&] {
                has_submitted.count_down();
                is_leaving.wait();
                sleep_seconds(0.1);
            });
            EXPECT_EQ(wait_and_release(work), DDP_OK);
            EXPECT_EQ(value, 2);
            EXPECT_EQ(failure_of(comm).status, DDP_OK);
            EXPECT_TRUE(fails_with(barrier(comm), DDP_ERROR_PEER_LOST,
                                   {"rank 0", destroys ? "after 1 calls" : "exited"}));
        });
    }
}

TEST(Failure, DestroyAbortsPendingWork) {
    const Latch has_destroyed;
    run_ranks(2, [&](Comm &comm, int rank) {
        if (rank == 1) {
            has_destroyed.wait();
            EXPECT_TRUE(fails_with(barrier(comm), DDP_ERROR_ABORTED, {"rank 0", "work pending"}));
            return;
        }
        ddp_work *work = nullptr;
        REQUIRE_OK(ddp_barrier(comm, nullptr, &work));
        comm.destroy();
        EXPECT_EQ(ddp_work_test(work), DDP_ERROR_ABORTED);
        ddp_work_release(work);
        has_destroyed.count_down();
    });
}

TEST(Failure, ARankThatLeavesAfterARefusalStillGivesItsReason) {
    const Latch has_left;
    run_ranks(2, [&](Comm &comm, int rank) {
        if (rank == 1) {
            REQUIRE_OK(ddp_comm_refuse(comm, "the array is read-only"));
            comm.destroy();
            return has_left.count_down();
        }
        has_left.wait();
        EXPECT_TRUE(fails_with(barrier(comm), DDP_ERROR_MISMATCH, {"rank 1", "is read-only"}));
    });
}

TEST(Failure, LateRanksAreNamedInOneWarningAndThenInTheTimeout) {
    const Latch has_timed_out;
    run_processes(4, [&](int rank) {
        const Comm joined_without_hurry;
        setenv("LIBDDP_LATE_WARNING", "0.1", 1);
        const Comm comm;
        static std::vector<std::string> warnings;
        ddp_set_log_callback(
            [](void *, ddp_log_level, const char *message) {
                if (contains(message, "not arrived")) warnings.emplace_back(message);
            },
            nullptr);
        const ddp_call_options options = timeout_option(0.6);
        if (rank != 1) has_timed_out.wait();
        EXPECT_TRUE(fails_with(ddp_barrier(comm, &options, nullptr), DDP_ERROR_TIMEOUT,
                               {"barrier #1", "ranks 0, 2-3", "0.6 s", "LIBDDP_TIMEOUT"}));
        has_timed_out.count_down();
        ASSERT_EQ(warnings.size(), rank == 1 ? 1U : 0U);
        if (rank == 1) EXPECT_PRED2(contains, warnings[0], "ranks 0, 2-3");
    });
}

TEST(Failure, TheTimeoutComesFromTheOptionOrElseTheVariable) {
    for (const bool has_option : {false, true}) {
        const Latch have_started(2);
        const Latch has_timed_out;
        run_processes(2, [&](int rank) {
            setenv("LIBDDP_TIMEOUT", has_option ? "1000" : "1.5", 1);
            auto options = sized<ddp_comm_options>();
            options.timeout_seconds = has_option ? 1.5 : 0;
            have_started.count_down();
            have_started.wait();
            const Comm comm(&options);
            if (rank == 1) return has_timed_out.wait();
            ddp_work *work = nullptr;
            REQUIRE_OK(ddp_barrier(comm, nullptr, &work));
            while (ddp_work_test(work) == DDP_PENDING) sleep_seconds(0.01);
            EXPECT_TRUE(fails_with(ddp_work_test(work), DDP_ERROR_TIMEOUT, {"rank 1", "1.5 s"}));
            ddp_work_release(work);
            has_timed_out.count_down();
        });
    }
}

TEST(Failure, AStalledRankThatWakesCannotWriteIntoAFailedBuffer) {
    const Latch is_stopped;
    const Latch has_failed;
    const Latch has_woken;
    run_ranks(2, [&](Comm &comm, int rank) {
        constexpr size_t count = 100000;
        Buffer buffer(comm, 4 * count, true);
        auto *values = buffer.data<float>();
        std::fill_n(values, count, 1);
        if (rank == 1) {
            ddp_work *work = nullptr;
            REQUIRE_OK(sum(comm, values, count, &work));
            EXPECT_EQ(ddp_work_wait(work, 0.01), DDP_PENDING);
            stop_while([&] {
                is_stopped.count_down();
                has_failed.wait();
            });
            EXPECT_EQ(wait_and_release(work), DDP_ERROR_TIMEOUT);
            has_woken.count_down();
            return;
        }
        is_stopped.wait();
        const ddp_call_options options = timeout_option(0.1);
        EXPECT_EQ(
            ddp_allreduce(comm, values, values, count, DDP_FLOAT32, DDP_SUM, &options, nullptr),
            DDP_ERROR_TIMEOUT);
        EXPECT_EQ(values[count - 1], 1); // the copy kept what was there
        std::fill_n(values, count, 7);
        has_failed.count_down();
        has_woken.wait();
        EXPECT_EQ(std::count(values, values + count, 7), static_cast<long>(count));
    });
}

TEST(Failure, AnInterruptionEndsAWaitHarmlesslyAndABlockingCallForAll) {
    const Latch has_waited;
    const Latch has_blocked;
    run_processes(2, [&](int rank) {
        std::atomic<int> interrupted{0};
        auto options = sized<ddp_comm_options>();
        options.interrupted = [](void *user) {
            return static_cast<std::atomic<int> *>(user)->load();
        };
        options.interrupted_user = &interrupted;
        const Comm comm(&options);
        if (rank == 1) {
            has_waited.wait();
            REQUIRE_OK(barrier(comm));
            has_blocked.wait();
        } else {
            ddp_work *work = nullptr;
            REQUIRE_OK(ddp_barrier(comm, nullptr, &work));
            interrupted = 1;
            EXPECT_EQ(ddp_work_wait(work, -1), DDP_PENDING);
            interrupted = 0;
            has_waited.count_down();
            EXPECT_EQ(wait_and_release(work), DDP_OK);
            interrupted = 1;
        }
        EXPECT_TRUE(fails_with(barrier(comm), DDP_ERROR_INTERRUPTED, {"rank 0", "ddp_barrier"}));
        has_blocked.count_down();
    });
}

TEST(Failure, AbortFromAnotherThreadEndsABlockingCall) {
    const Latch has_aborted;
    run_ranks(2, [&](Comm &comm, int rank) {
        if (rank == 1) return has_aborted.wait();
        std::thread aborter([&] {
            sleep_seconds(0.05);
            EXPECT_EQ(ddp_comm_abort(comm, "stop"), DDP_OK);
        });
        EXPECT_TRUE(fails_with(barrier(comm), DDP_ERROR_ABORTED, {"stop"}));
        aborter.join();
        has_aborted.count_down();
    });
}

} // namespace
