// Communicators from ddp_comm_split and ddp_comm_subset.
#include <csignal>
#include <map>
#include <thread>

#include "core/oracle.h"
#include "core/trial.h"

namespace {

// Collective on `derived`, whose rank i must be members[i] of `origin`.
void expect_members(ddp_comm *derived, ddp_comm *origin, const std::vector<int32_t> &members) {
    ASSERT_EQ(gather_values(derived, ddp_comm_rank(origin)),
              std::vector<int64_t>(members.begin(), members.end()));
    EXPECT_EQ(members.at(ddp_comm_rank(derived)), ddp_comm_rank(origin));
    std::map<int, int> hosts;
    for (size_t i = 0; i < members.size(); i++) {
        const int host =
            hosts.emplace(ddp_comm_host(origin, members[i]), hosts.size()).first->second;
        EXPECT_EQ(ddp_comm_host(derived, static_cast<int32_t>(i)), host);
    }
}

bool has(const std::vector<int32_t> &ranks, int rank) {
    return std::count(ranks.begin(), ranks.end(), rank) > 0;
}

class Derived : public LayoutTest {};
INSTANTIATE_LAYOUTS(Derived, "aaaaa", "aabbc");

TEST_P(Derived, ASplitOrdersEachColourByKeyAndThenByRank) {
    run([](OwnedComm &comm, int rank) {
        for (uint64_t seed = 0; seed < 12; seed++) {
            const int colours[] = {DDP_NO_COLOUR, 0, 0, INT32_MAX, INT32_MAX, 5};
            const int keys[] = {INT32_MIN, -1, 0, 0, INT32_MAX};
            const auto colour = [&](int of) {
                return colours[oracle::random_bits(seed, of, 0) % 6];
            };
            const auto key = [&](int of) { return keys[oracle::random_bits(seed, of, 1) % 5]; };
            ddp_comm *made = comm;
            REQUIRE_OK(ddp_comm_split(comm, colour(rank), key(rank), &made));
            ASSERT_EQ(made == nullptr, colour(rank) == DDP_NO_COLOUR);
            const OwnedComm derived(made);
            if (!derived) continue;
            std::vector<int32_t> members;
            for (int other = 0; other < size(); other++) {
                if (colour(other) == colour(rank)) members.push_back(other);
            }
            std::stable_sort(members.begin(), members.end(),
                             [&](int a, int b) { return key(a) < key(b); });
            expect_members(derived, comm, members);
            run_every_kind(derived, size_t{64} << seed, seed);
        }
        EXPECT_TRUE(split(comm, DDP_NO_COLOUR, 0) == nullptr);
    });
}

TEST_P(Derived, MayBeNestedAndOutliveTheirOrigins) {
    run([](OwnedComm &comm, int rank) {
        OwnedComm reversed = split(comm, 0, -rank);
        if (rank == 3) return;
        OwnedComm four = subset(reversed, {4, 0, 3, 2});
        expect_members(four, comm, {0, 4, 1, 2});
        const OwnedComm pair = split(four, ddp_comm_rank(four) / 2, -rank);
        expect_members(pair, comm,
                       rank % 4 ? std::vector<int32_t>{2, 1} : std::vector<int32_t>{4, 0});
        Buffer from_origin(comm, 400000, true);
        comm.destroy();
        four.destroy();
        reversed.destroy();
        run_every_kind(pair, 100000, 1);
        run_every_kind(duplicate(pair), 100, 2);
        std::fill_n(from_origin.data<float>(), 100000, 2);
        REQUIRE_OK(sum(pair, from_origin.data<float>(), 100000));
        EXPECT_EQ(from_origin.data<float>()[99999], 4);
    });
}

TEST_P(Derived, SubsetsMayOverlapAndNeedNoOtherRank) {
    const Latch have_finished(4);
    run([&](OwnedComm &comm, int rank) {
        // Rank 0 is in none of them, and a collective that waits for it is pending meanwhile.
        if (rank == 0) have_finished.wait();
        Pending pending;
        REQUIRE_OK(ddp_barrier(comm, nullptr, pending.add()));
        const std::vector<int32_t> lists[] = {{4, 1, 2}, {3}, {2, 3}, {1, 2, 3, 4}, {3, 2}, {1, 4}};
        std::vector<OwnedComm> made;
        for (const auto &list : lists) {
            if (!has(list, rank)) continue;
            made.push_back(subset(comm, list));
            expect_members(made.back(), comm, list);
        }
        for (const OwnedComm &each : made) run_every_kind(each, 50000, 3);
        have_finished.count_down();
        pending.expect_all();
        expect_usable(comm);
    });
}

TEST_P(Derived, EqualListsPairUpInOrderAndEachHasItsOwnOrder) {
    run([](OwnedComm &comm, int rank) {
        // Others' earlier subsets must not shift the pairing.
        if (rank < 2) expect_usable(subset(comm, {0, 1}));
        if (rank == 0 || rank == 3) return;
        std::vector<OwnedComm> twins;
        for (const int origin : {0, 0, 1, 1}) {
            twins.push_back(origin == 0 ? subset(comm, {1, 2, 4}) : subset(twins[0], {0, 1, 2}));
        }
        Trials trials;
        Pending pending;
        for (int turn = 0; turn < 4; turn++) {
            const size_t i = (turn + rank) % 4;
            const Plan plan = {ALLREDUCE, 300000, DDP_INT32, DDP_SUM, 0, i};
            trials.push_back(std::make_unique<Trial>(twins[i], plan));
            REQUIRE_OK(trials.back()->submit(nullptr, pending.add()));
        }
        pending.expect_all();
        for (const auto &trial : trials) trial->check();
    });
}

TEST_P(Derived, HaveBucketsOfTheirOwn) {
    run([](OwnedComm &comm, int rank) {
        const OwnedComm half = split(comm, rank % 2, -rank);
        const Set of_half(half, {7, 100000});
        const Set of_all(comm, {7, 100000});
        for (const Set *set : {&of_half, &of_all}) {
            REQUIRE_OK(ddp_buckets_begin(*set, 1, set == &of_all ? 5 : ddp_comm_size(half), 1));
            for (const int i : {1, 0}) set->produce(i, static_cast<float>(rank));
        }
        Pending pending;
        REQUIRE_OK(ddp_buckets_finish(rank < 2 ? of_half : of_all, pending.add()));
        REQUIRE_OK(ddp_buckets_finish(rank < 2 ? of_all : of_half, pending.add()));
        pending.expect_all();
        for (const int i : {0, 1}) {
            EXPECT_TRUE(of_half.holds(i, rank % 2 ? 4 : 6));
            EXPECT_TRUE(of_all.holds(i, 10));
        }
    });
}

TEST_P(Derived, FailOnTheirOwnWhileOthersAreInFlight) {
    run([](OwnedComm &comm, int rank) {
        const OwnedComm sibling = duplicate(comm);
        for (uint64_t seed = 0; seed < 8; seed++) {
            const OwnedComm doomed = split(comm, 0, -rank);
            Trial lost(doomed,
                       {seed % 2 ? ALLREDUCE : ALLTOALL, 300000, DDP_INT32, DDP_SUM, 0, seed});
            Trial kept(sibling, {ALLREDUCE, 300000, DDP_INT32, DDP_SUM, 0, seed});
            Pending pending;
            REQUIRE_OK(barrier(comm));
            REQUIRE_OK(kept.submit(nullptr, pending.add()));
            ddp_work *work = nullptr;
            lost.submit(nullptr, &work);
            if (rank == 0) {
                ddp_work_wait(work, 0.001 * static_cast<double>(seed));
                REQUIRE_OK(ddp_comm_abort(doomed, "only this one"));
            }
            EXPECT_TRUE(
                fails_with(barrier(doomed), DDP_ERROR_ABORTED, {"rank 4", "only this one"}));
            EXPECT_EQ(failure_report(doomed).rank, 4);
            if (work && wait_and_release(work) == DDP_OK) lost.check();
            pending.expect_all();
            kept.check();
        }
        REQUIRE_OK(barrier(sibling));
        if (rank == 2) REQUIRE_OK(ddp_comm_abort(comm, "the origin"));
        EXPECT_TRUE(fails_with(barrier(comm), DDP_ERROR_ABORTED, {"the origin"}));
        ddp_comm *none = sibling;
        EXPECT_EQ(ddp_comm_split(comm, 0, 0, &none), DDP_ERROR_ABORTED);
        EXPECT_EQ(none, nullptr);
        run_every_kind(sibling, 100000, 1);
    });
}

TEST_P(Derived, WithoutAKilledRankGoOn) {
    const Latch have_split(5);
    const auto body = [&](OwnedComm &comm, int rank) {
        const OwnedComm survivors = split(comm, rank == 0 ? DDP_NO_COLOUR : 0, 0);
        have_split.count_down();
        have_split.wait();
        if (rank == 0) raise(SIGKILL);
        EXPECT_TRUE(fails_with(barrier(comm), DDP_ERROR_PEER_LOST, {"rank 0"}));
        run_every_kind(survivors, 100000, 1);
    };
    run(body, {/*killed=*/{0}});
}

TEST_P(Derived, ManyRunAtOnceEachFromItsOwnThread) {
    run([](OwnedComm &comm, int rank) {
        std::vector<OwnedComm> parts;
        parts.reserve(6);
        for (int i = 0; i < 6; i++) parts.push_back(split(comm, rank % (1 + i % 2), rank * i % 5));
        std::vector<std::thread> threads;
        threads.reserve(6);
        for (int i = 0; i < 6; i++) {
            threads.emplace_back([&, i] {
                try {
                    const OwnedComm own = duplicate(parts[i]);
                    const std::vector<int32_t> list = {i % 5, (i + 1 + i / 5) % 5};
                    if (has(list, rank)) expect_members(subset(comm, list), comm, list);
                    for (uint64_t seed = 0; seed < 30; seed++) {
                        Trial(own, any_plan(1 << 19, ddp_comm_size(own), 100 * i + seed)).run();
                    }
                } catch (const std::exception &error) {
                    ADD_FAILURE() << error.what();
                }
            });
        }
        for (std::thread &thread : threads) thread.join();
    });
}

TEST_P(Derived, ASubsetNamesTheMemberThatNeverCalls) {
    const Latch have_started(5);
    const Latch have_timed_out(2);
    run_processes(5, [&](int rank) {
        simulate_hosts(GetParam()[2] == 'a' ? 5 : 2);
        const OwnedComm joined_without_hurry = create();
        setenv("LIBDDP_TIMEOUT", "1.5", 1);
        have_started.count_down();
        have_started.wait();
        const OwnedComm comm = create();
        if (rank > 1) return have_timed_out.wait();
        // Its place in the list and in the origin are equal, so either name will do.
        const int32_t ranks[] = {1, 0, 2};
        ddp_comm *derived = comm;
        EXPECT_TRUE(
            fails_with(ddp_comm_subset(comm, ranks, 3, &derived), DDP_ERROR_TIMEOUT, {"rank 2"}));
        EXPECT_EQ(derived, nullptr);
        have_timed_out.count_down();
    });
}

} // namespace
