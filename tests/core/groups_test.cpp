// Groups of sends, receives and collectives.
#include <random>

#include "core/trial.h"

namespace {

// Sends and receives that are added to a group in an order of this rank's own.
class Exchange {
  public:
    Exchange(ddp_comm *comm, uint64_t seed)
        : comm_(comm), rank_(ddp_comm_rank(comm)), seed_(seed) {}

    void send(int to, size_t bytes) { calls_.push_back({true, to, message(rank_, to, bytes)}); }
    void receive(int from, size_t bytes) { calls_.push_back({false, from, Bytes(bytes)}); }
    void ring(size_t bytes) {
        const int size = ddp_comm_size(comm_);
        send((rank_ + 1) % size, bytes);
        receive((rank_ + size - 1) % size, bytes);
    }
    void add_to(const Group &group) {
        std::shuffle(calls_.begin(), calls_.end(), std::minstd_rand(seed_ * 100 + rank_));
        for (auto &[sends, peer, bytes] : calls_) {
            REQUIRE_OK(sends ? ddp_send(comm_, bytes.data(), bytes.size(), DDP_UINT8, peer, 0,
                                        group.options(), nullptr)
                             : ddp_recv(comm_, bytes.data(), bytes.size(), DDP_UINT8, peer, 0,
                                        nullptr, group.options(), nullptr));
        }
    }
    void check() const {
        for (const auto &[sends, peer, bytes] : calls_) {
            if (!sends) EXPECT_TRUE(bytes == message(peer, rank_, bytes.size())) << "from " << peer;
        }
    }

  private:
    struct Call {
        bool sends;
        int peer;
        Bytes bytes;
    };
    Bytes message(int from, int to, size_t bytes) const {
        return pattern(seed_ * 100 + from * 10 + to, bytes);
    }

    ddp_comm *comm_;
    int rank_;
    uint64_t seed_;
    std::vector<Call> calls_;
};

void add_trial(Trials &trials, ddp_comm *comm, const Group &group, const Plan &plan) {
    trials.push_back(std::make_unique<Trial>(comm, plan));
    REQUIRE_OK(trials.back()->submit(group.options()));
}

ddp_status add_sum(ddp_comm *comm, const Group &group, float *values, size_t count) {
    return ddp_allreduce(comm, values, values, count, DDP_FLOAT32, DDP_SUM, group.options(),
                         nullptr);
}

class Groups : public LayoutTest {};
INSTANTIATE_LAYOUTS(Groups, "a", "aaa", "ab", "aabbc");

TEST_P(Groups, RingsAndAllPairsCompleteInAnyOrder) {
    run([](OwnedComm &comm, int) {
        const Group group(comm);
        for (const size_t bytes : {0, 8, 20000, 2000000}) {
            Exchange ring(comm, bytes);
            ring.ring(bytes);
            ring.add_to(group);
            REQUIRE_OK(group.submit());
            ring.check();

            Exchange all_pairs(comm, bytes + 1);
            for (int peer = 0; peer < size(); peer++) {
                all_pairs.send(peer, bytes / 2);
                all_pairs.receive(peer, bytes / 2);
            }
            all_pairs.add_to(group);
            ddp_work *work = nullptr;
            REQUIRE_OK(group.submit(&work));
            REQUIRE_OK(wait_and_release(work));
            all_pairs.check();
        }
    });
}

TEST_P(Groups, MessagesKeepTheirOrderAndMeetCallsOutsideAGroup) {
    run([](OwnedComm &comm, int rank) {
        const int last = size() - 1;
        const int32_t sent[3] = {5, 6, 7};
        int32_t got[3][2] = {};
        ddp_message messages[3] = {sized<ddp_message>(), sized<ddp_message>(),
                                   sized<ddp_message>()};
        Pending pending;
        const Group group(comm);
        for (int i = 0; i < 3 && rank == 0; i++) {
            REQUIRE_OK(ddp_send(comm, &sent[i], 1, DDP_INT32, last, i, nullptr, pending.add()));
        }
        // No other rank submits a group, so this one must take no place among the collectives.
        if (rank == last) {
            for (int i = 0; i < 3; i++) {
                REQUIRE_OK(ddp_recv(comm, got[i], 2, DDP_INT32, DDP_ANY_RANK, DDP_ANY_TAG,
                                    &messages[i], group.options(), nullptr));
            }
            REQUIRE_OK(group.submit());
            for (int i = 0; i < 3; i++) {
                EXPECT_TRUE(got[i][0] == sent[i] && messages[i].tag == i && messages[i].count == 1);
            }
        }
        pending.expect_all();
        expect_usable(comm);
    });
}

TEST_P(Groups, SmallCollectivesOfOneKindTravelAsOne) {
    run([](OwnedComm &comm, int) {
        const Group group(comm);
        for (const Kind kind :
             {ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, GATHER, SCATTER, ALLTOALL}) {
            Plan plan = random_plan(kind, 0, size(), size());
            Trials trials;
            for (plan.seed = 0; plan.seed < 20; plan.seed++) {
                plan.count = plan.seed * 7 % 13;
                add_trial(trials, comm, group, plan);
            }
            const uint64_t before = counters_of(comm).operations;
            REQUIRE_OK(group.submit());
            EXPECT_EQ(counters_of(comm).operations - before, 1U) << kind_name(kind);
            for (const auto &trial : trials) trial->check();
        }
    });
}

TEST_P(Groups, CallsThatDifferInDtypeOpOrRootAreKeptApart) {
    run([](OwnedComm &comm, int) {
        const Group group(comm);
        Trials trials;
        for (uint64_t seed = 0; seed < 48; seed++) {
            const Kind kinds[] = {REDUCE, BROADCAST, ALLREDUCE};
            add_trial(trials, comm, group,
                      {kinds[seed % 3], 1 + seed % 5, seed & 1 ? DDP_INT32 : DDP_FLOAT32,
                       seed & 2 ? DDP_MAX : DDP_SUM, seed & 4 ? size() - 1 : 0, seed});
        }
        REQUIRE_OK(group.submit());
        for (const auto &trial : trials) trial->check();
    });
}

TEST_P(Groups, HundredsOfSmallCollectivesMayExceedAnyOneBuffer) {
    run([](OwnedComm &comm, int) {
        const Group group(comm);
        Trials trials;
        for (uint64_t seed = 0; seed < 600; seed++) {
            add_trial(
                trials, comm, group,
                {seed % 3 ? ALLREDUCE : ALLGATHER, seed * 37 % 1000, DDP_INT32, DDP_SUM, 0, seed});
        }
        REQUIRE_OK(group.submit());
        for (const auto &trial : trials) trial->check();
    });
}

TEST_P(Groups, MayMixAnyCallsAndBeReusedWhileEarlierOnesRun) {
    run([](OwnedComm &comm, int) {
        Trials trials;
        std::vector<std::unique_ptr<Exchange>> rings;
        Pending pending;
        {
            const Group group(comm);
            for (uint64_t round = 0; round < 6; round++) {
                for (uint64_t i = 0; i < 12; i++) {
                    add_trial(trials, comm, group, any_plan(1 << 18, size(), round * 12 + i));
                }
                rings.push_back(std::make_unique<Exchange>(comm, round));
                rings.back()->ring(size_t{10} << 3 * round);
                rings.back()->add_to(group);
                REQUIRE_OK(group.submit(pending.add()));
            }
        }
        pending.expect_all();
        for (const auto &trial : trials) trial->check();
        for (const auto &ring : rings) ring->check();
    });
}

TEST_P(Groups, NothingRunsBeforeSubmitAndAnEmptyOneDoesNothing) {
    run([](OwnedComm &comm, int rank) {
        float dropped = 1;
        if (rank == 0) {
            const Group group(comm);
            Pending pending;
            REQUIRE_OK(group.submit());
            REQUIRE_OK(group.submit(pending.add()));
            pending.expect_all();
            REQUIRE_OK(add_sum(comm, group, &dropped, 1));
        }
        const Group group(comm);
        float value = 1;
        REQUIRE_OK(add_sum(comm, group, &value, 1));
        expect_usable(comm);
        value = 2;
        REQUIRE_OK(group.submit());
        REQUIRE_OK(group.submit());
        EXPECT_EQ(value, 2 * size());
        EXPECT_EQ(dropped, 1);
    });
}

TEST_P(Groups, BorrowArraysAndLabelsOnlyUntilTheCallReturns) {
    run([](OwnedComm &comm, int rank) {
        const Group group(comm);
        const int32_t own = rank;
        std::vector<int32_t> got(2 * size());
        Pending pending;
        for (const bool in_group : {true, false}) {
            std::vector<size_t> counts(size(), 1);
            std::vector<size_t> offsets(size());
            for (int i = 0; i < size(); i++) offsets[i] = 2 * i + in_group;
            std::string label = "the same on every rank";
            ddp_call_options options = label_option(label.c_str());
            if (in_group) options.group = group;
            if (rank == 0) sleep_seconds(0.01);
            REQUIRE_OK(ddp_allgatherv(comm, &own, got.data(), counts.data(), offsets.data(),
                                      DDP_INT32, &options, in_group ? nullptr : pending.add()));
            counts.assign(size(), 1000);
            offsets.assign(size(), 1000);
            label[0] = static_cast<char>('a' + rank);
        }
        REQUIRE_OK(group.submit());
        pending.expect_all();
        for (int i = 0; i < 2 * size(); i++) EXPECT_EQ(got[i], i / 2);
    });
}

// Gathering the inputs at submission would read them before the earlier work has written them.
TEST_P(Groups, CollectivesSeeEarlierWorkAndLaterWorkSeesThem) {
    const Latch have_submitted(size() - 1);
    run([&](OwnedComm &comm, int rank) {
        if (rank == 0) have_submitted.wait();
        float values[4] = {1, 2, 3, 4};
        const Group group(comm);
        Pending pending;
        REQUIRE_OK(sum(comm, values, 4, pending.add()));
        for (float &value : values) REQUIRE_OK(add_sum(comm, group, &value, 1));
        REQUIRE_OK(group.submit(pending.add()));
        REQUIRE_OK(sum(comm, values, 4, pending.add()));
        have_submitted.count_down();
        pending.expect_all();
        for (int i = 0; i < 4; i++) EXPECT_EQ(values[i], (i + 1) * size() * size() * size());
    });
}

TEST_P(Groups, OneRefusedCallSpoilsTheGroupUntilItIsSubmitted) {
    run([](OwnedComm &comm, int rank) {
        const Group group(comm);
        float value = 1;
        const float stray = 9;
        REQUIRE_OK(add_sum(comm, group, &value, 1));
        REQUIRE_OK(ddp_send(comm, &stray, 1, DDP_FLOAT32, rank, 0, group.options(), nullptr));
        EXPECT_TRUE(fails_with(add_sum(comm, group, nullptr, 1), DDP_ERROR_ARGUMENT, {"is null"}));
        auto *work = reinterpret_cast<ddp_work *>(&value);
        EXPECT_TRUE(fails_with(group.submit(&work), DDP_ERROR_ARGUMENT, {"is null"}));
        EXPECT_EQ(work, nullptr);
        expect_usable(comm);
        EXPECT_EQ(value, 1);

        float got = 0;
        REQUIRE_OK(ddp_send(comm, &value, 1, DDP_FLOAT32, rank, 0, group.options(), nullptr));
        REQUIRE_OK(
            ddp_recv(comm, &got, 1, DDP_FLOAT32, rank, 0, nullptr, group.options(), nullptr));
        REQUIRE_OK(group.submit());
        EXPECT_EQ(got, 1);
    });
}

} // namespace
