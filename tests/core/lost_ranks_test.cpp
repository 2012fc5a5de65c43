// Dead, stopped, late and departed ranks, across hosts and for sends and receives.
#include <unistd.h>

#include <csignal>
#include <thread>

#include "core/oracle.h"
#include "core/trial.h"

namespace {

void expect_blamed(ddp_comm *comm, ddp_status status, ddp_status expected, int culprit) {
    EXPECT_TRUE(fails_with(status, expected, {rank_name(culprit)}));
    EXPECT_EQ(failure_report(comm).rank, culprit) << failure_report(comm).message;
}

// Runs and checks seeded collectives and messages until one fails.
ddp_status work_until_failure(ddp_comm *comm, uint64_t seed) {
    const int rank = ddp_comm_rank(comm);
    const int size = ddp_comm_size(comm);
    const int previous = (rank + size - 1) % size;
    for (;; seed++) {
        Trial trial(comm, any_plan(1 << 20, size, seed));
        ddp_status status = trial.submit();
        if (status != DDP_OK) return status;
        trial.check();

        const Bytes sent = pattern(seed + rank, seed % 3 ? 100 : 400000);
        Bytes got(sent.size());
        ddp_work *work = nullptr;
        status = send_bytes(comm, sent, (rank + 1) % size, 0, &work);
        if (status == DDP_OK) status = recv_bytes(comm, got, previous, 0);
        if (status == DDP_OK) EXPECT_TRUE(got == pattern(seed + previous, got.size()));
        if (work) wait_and_release(work);
    }
}

class LostRanks : public LayoutTest {};
INSTANTIATE_LAYOUTS(LostRanks, "aaa", "abc", "aabbc");

// The first round has no traffic before the kill, and so no open connection that could break.
TEST_P(LostRanks, AKilledRankIsNamedOnEveryRankAlthoughItsChildrenLive) {
    for (const int victim : {size() - 1, 0, 1}) {
        const Latch are_ready(size());
        const Latch have_noticed(size() - 1);
        const auto body = [&](OwnedComm &comm, int rank) {
            if (victim != size() - 1) run_every_kind(comm, 1000, 1);
            are_ready.count_down();
            if (rank == victim) {
                are_ready.wait();
                if (fork() == 0) {
                    alarm(100);
                    have_noticed.wait();
                    _exit(0);
                }
                raise(SIGKILL);
            }
            const ddp_call_options options = timeout_option(15);
            expect_blamed(comm, Trial(comm, {ALLREDUCE, 100000}).submit(&options),
                          DDP_ERROR_PEER_LOST, victim);
            have_noticed.count_down();
        };
        run(body, {/*killed=*/{victim}});
    }
}

TEST_P(LostRanks, AKilledRankEndsASendOrAReceiveThatNeedsIt) {
    enum { RECEIVE, RECEIVE_FROM_ANY, SEND };
    for (const int call : {RECEIVE, RECEIVE_FROM_ANY, SEND}) {
        const int victim = size() - 1;
        const Latch has_submitted;
        const Latch have_noticed(size() - 1);
        const auto body = [&](OwnedComm &comm, int rank) {
            // Across hosts, only a rank that has been heard from is known to have crashed.
            if (call == RECEIVE_FROM_ANY) run_every_kind(comm, 100000, 1);
            if (rank > 0) has_submitted.wait();
            if (rank == victim) raise(SIGKILL);
            Bytes bytes(rank == 0 ? 80 << 20 : 1);
            ddp_work *work = nullptr;
            if (rank == 0) {
                REQUIRE_OK(call == SEND
                               ? send_bytes(comm, bytes, victim, 0, &work)
                               : recv_bytes(comm, bytes, call == RECEIVE ? victim : DDP_ANY_RANK, 0,
                                            &work));
                has_submitted.count_down();
            }
            // The others wait for rank 0, which is alive but will never send.
            const ddp_status status = work ? wait_and_release(work) : recv_bytes(comm, bytes, 0, 0);
            expect_blamed(comm, status, DDP_ERROR_PEER_LOST, victim);
            have_noticed.count_down();
            have_noticed.wait();
        };
        SCOPED_TRACE(call);
        run(body, {/*killed=*/{victim}});
    }
}

TEST_P(LostRanks, AKillAtARandomMomentNeverGivesAWrongResult) {
    for (uint64_t seed = 0; seed < 6; seed++) {
        const int victim = static_cast<int>(seed % size());
        const auto body = [&](OwnedComm &comm, int rank) {
            if (rank == victim) {
                std::thread([seed] {
                    sleep_seconds(static_cast<double>(oracle::random_bits(seed, 0, 0) % 100) *
                                  1e-3);
                    kill(getpid(), SIGKILL);
                }).detach();
            }
            expect_blamed(comm, work_until_failure(comm, 1000 * seed), DDP_ERROR_PEER_LOST, victim);
        };
        run(body, {/*killed=*/{victim}});
    }
}

// Most ranks wait for a neighbour that is itself only waiting, and must not blame that one.
TEST_P(LostRanks, TheTimeoutNamesTheLateRankOnEveryRank) {
    run([](OwnedComm &origin, int rank) {
        run_every_kind(origin, 100, 1);
        for (const int late : {0, 1, size() - 1}) {
            const OwnedComm comm = duplicate(origin);
            Trial trial(comm,
                        late == 1 ? Plan{ALLREDUCE, 300000} : Plan{late ? BARRIER : ALLGATHER, 1});
            const ddp_call_options options = timeout_option(0.5);
            REQUIRE_OK(barrier(origin));
            if (rank != late) expect_blamed(comm, trial.submit(&options), DDP_ERROR_TIMEOUT, late);
            REQUIRE_OK(barrier(origin));
            if (rank == late) expect_blamed(comm, trial.submit(), DDP_ERROR_TIMEOUT, late);
        }
    });
}

TEST_P(LostRanks, AStoppedRankIsNamedAndCannotWriteIntoFailedBuffersOnWaking) {
    const int stopped = size() - 2;
    const Latch is_stopped;
    const Latch have_failed(size() - 1);
    const Latch has_woken;
    run([&](OwnedComm &comm, int rank) {
        constexpr size_t count = 500000;
        run_every_kind(comm, 100, 1);
        Buffer buffer(comm, 4 * count, rank % 2 == 0);
        auto *values = buffer.data<float>();
        if (rank == stopped) {
            ddp_work *work = nullptr;
            REQUIRE_OK(sum(comm, values, count, &work));
            EXPECT_EQ(ddp_work_wait(work, 0.05), DDP_PENDING);
            stop_while([&] {
                is_stopped.count_down();
                have_failed.wait();
            });
            EXPECT_EQ(wait_and_release(work), DDP_ERROR_TIMEOUT);
            has_woken.count_down();
            return;
        }
        is_stopped.wait();
        const ddp_call_options options = timeout_option(0.5);
        expect_blamed(
            comm,
            ddp_allreduce(comm, values, values, count, DDP_FLOAT32, DDP_SUM, &options, nullptr),
            DDP_ERROR_TIMEOUT, stopped);
        std::fill_n(values, count, 7);
        have_failed.count_down();
        has_woken.wait();
        sleep_seconds(0.05);
        EXPECT_EQ(std::count(values, values + count, 7), static_cast<long>(count));
    });
}

// The leaders of the hosts wait for each other, and could keep an old blame alive between them.
TEST(LateRanks, OneThatWasStoppedForAWhileIsNotBlamedForAnotherThatStillIs) {
    const Latch are_stopped(2), have_failed(4);
    run_processes(5, [&](int rank) {
        simulate_hosts(2);
        const OwnedComm comm = create();
        std::vector<float> values(500000);
        const ddp_call_options options = timeout_option(2.5);
        const bool stops = rank % 2 == 1;
        if (!stops) are_stopped.wait();
        ddp_work *work = nullptr;
        REQUIRE_OK(ddp_allreduce(comm, values.data(), values.data(), values.size(), DDP_FLOAT32,
                                 DDP_SUM, &options, &work));
        if (stops) {
            EXPECT_EQ(ddp_work_wait(work, 0.05), DDP_PENDING);
            stop_while([&] {
                are_stopped.count_down();
                are_stopped.wait();
                rank == 1 ? sleep_seconds(0.8) : have_failed.wait();
            });
        }
        const ddp_status status = wait_and_release(work);
        if (rank == 3) return;
        have_failed.count_down();
        EXPECT_TRUE(fails_with(status, DDP_ERROR_TIMEOUT, {": rank 3 (", "has not arrived"}));
    });
}

// More is sent ahead than its kernel takes.
TEST(LostPair, ARankThatWasStoppedBeforeALargeCallLearnsWhyItFailedAndKeepsItsOtherCommunicators) {
    const Latch is_stopped, has_failed;
    run_processes(2, [&](int rank) {
        simulate_hosts(1);
        setenv("LIBDDP_TRANSPORT", "tcp", 1);
        const OwnedComm world = create();
        const OwnedComm comm = duplicate(world);
        if (rank == 1) {
            stop_while([&] {
                is_stopped.count_down();
                has_failed.wait();
            });
        }
        is_stopped.wait();
        Bytes data(16 << 20);
        const ddp_call_options options = timeout_option(rank == 0 ? 0.3 : 20);
        const ddp_status status = ddp_broadcast(comm, data.data(), data.data(), data.size(),
                                                DDP_UINT8, 0, &options, nullptr);
        if (rank == 0) has_failed.count_down();
        EXPECT_TRUE(fails_with(status, DDP_ERROR_TIMEOUT, {"rank 1"}));
        expect_usable(world);
    });
}

TEST_P(LostRanks, AMessageThatNeverComesOrIsNeverTakenTimesOut) {
    run([](OwnedComm &origin, int rank) {
        const int late = size() - 1;
        for (const bool sends : {false, true}) {
            const OwnedComm comm = duplicate(origin);
            REQUIRE_OK(barrier(origin));
            Bytes bytes(rank == 0 && sends ? 80 << 20 : 1);
            const ddp_call_options options = timeout_option(rank == 0 ? 0.2 : 0);
            const ddp_status status =
                rank == 0 && sends ? ddp_send(comm, bytes.data(), bytes.size(), DDP_UINT8, late, 5,
                                              &options, nullptr)
                                   : ddp_recv(comm, bytes.data(), 1, DDP_UINT8,
                                              rank == 0 ? late : 0, 6, nullptr, &options, nullptr);
            expect_blamed(comm, status, DDP_ERROR_TIMEOUT, late);
        }
    });
}

TEST_P(LostRanks, AbortAndDestroyEndPendingWorkOfEveryKindOnEveryRank) {
    for (const bool destroys : {false, true}) {
        const int culprit = size() - 1;
        const Latch have_submitted(size() - 1);
        run([&](OwnedComm &comm, int rank) {
            Bytes large(rank == 0 ? 80 << 20 : 1);
            Bytes never_sent(2);
            Trial trial(comm, {ALLTOALL, 100000});
            const Group group(comm);
            Pending pending;
            if (rank == culprit) have_submitted.wait();
            REQUIRE_OK(ddp_recv(comm, &never_sent[0], 1, DDP_UINT8, DDP_ANY_RANK, 1, nullptr,
                                nullptr, pending.add()));
            if (rank != culprit) {
                REQUIRE_OK(ddp_recv(comm, &never_sent[1], 1, DDP_UINT8, culprit, 2, nullptr,
                                    group.options(), nullptr));
                REQUIRE_OK(trial.submit(group.options()));
                REQUIRE_OK(group.submit(pending.add()));
                REQUIRE_OK(ddp_barrier(comm, nullptr, pending.add()));
            }
            if (rank == 0) REQUIRE_OK(send_bytes(comm, large, culprit, 0, pending.add()));
            have_submitted.count_down();
            if (rank == culprit && destroys) comm.destroy();
            if (rank == culprit && !destroys) REQUIRE_OK(ddp_comm_abort(comm, "no disk"));
            pending.expect_all(DDP_ERROR_ABORTED,
                               {rank_name(culprit), destroys ? "work pending" : "no disk"});
            if (comm) EXPECT_EQ(send_bytes(comm, never_sent, rank, 0), DDP_ERROR_ABORTED);
        });
    }
}

// Every rank goes as soon as its own call returns, and rank 0's returns early in most of these.
TEST_P(LostRanks, AFastRankMayLeaveOrExitFirst) {
    int round = 0;
    for (const Kind kind : {BROADCAST, SCATTER, REDUCE, ALLREDUCE}) {
        for (const bool destroys : {true, false}) {
            const size_t count = ++round % 4 < 2 ? 10 : 700000;
            run([&](OwnedComm &comm, int) {
                Trial(comm, {kind, count, DDP_INT32, DDP_SUM, kind == REDUCE ? size() - 1 : 0})
                    .run();
                if (!destroys) _exit(0);
            });
        }
    }
}

TEST_P(LostRanks, WhatARankSentBeforeItLeftArrivesAndAFurtherReceiveFails) {
    for (const bool destroys : {true, false}) {
        const int sender = size() - 1;
        const Latch have_talked(2);
        run([&](OwnedComm &comm, int rank) {
            const Bytes sent[] = {pattern(1, 3000000), pattern(2, 10), pattern(3, 3000)};
            if (rank == sender) {
                for (const Bytes &message : sent) REQUIRE_OK(send_bytes(comm, message, 0, 0));
                if (!destroys) exit_without_destroying();
                return;
            }
            for (size_t i = 0; i < 3 && rank == 0; i++) {
                Bytes got(sent[i].size());
                REQUIRE_OK(recv_bytes(comm, got, sender, 0));
                EXPECT_TRUE(got == sent[i]);
                sleep_seconds(0.1);
            }
            // Those who stay can still talk.
            if (rank > 1) return;
            Bytes word(100000);
            REQUIRE_OK(rank == 0 ? send_bytes(comm, word, 1, 0) : recv_bytes(comm, word, 0, 0));
            have_talked.count_down();
            have_talked.wait();
            expect_blamed(comm, recv_bytes(comm, word, sender, 0), DDP_ERROR_PEER_LOST, sender);
        });
    }
}

TEST_P(LostRanks, AReceiveFromAnyRankOutlivesRanksThatLeaveInGoodOrder) {
    const Latch have_left(size() - 2);
    run([&](OwnedComm &comm, int rank) {
        Bytes word(1, rank);
        if (rank == 0) {
            REQUIRE_OK(recv_bytes(comm, word, DDP_ANY_RANK, 0));
            EXPECT_EQ(word[0], size() - 1);
        } else if (rank == size() - 1) {
            have_left.wait();
            sleep_seconds(0.3);
            REQUIRE_OK(send_bytes(comm, word, 0, 0));
        } else {
            comm.destroy();
            have_left.count_down();
        }
    });
}

TEST_P(LostRanks, ACollectiveAfterARankHasLeftNamesIt) {
    for (const bool is_derived : {false, true}) {
        const Latch have_begun(size());
        run([&](OwnedComm &origin, int rank) {
            OwnedComm derived = duplicate(origin);
            OwnedComm &comm = is_derived ? derived : origin;
            expect_usable(comm);
            have_begun.count_down();
            have_begun.wait();
            if (rank == size() - 1) comm.destroy();
            if (comm) expect_blamed(comm, barrier(comm), DDP_ERROR_PEER_LOST, size() - 1);
            if (is_derived) expect_usable(origin);
        });
    }
}

} // namespace
