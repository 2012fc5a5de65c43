// Ranks that disagree about a collective, a message or a group.
#include <cstring>

#include "core/trial.h"

namespace {

using Call = std::function<ddp_status(ddp_comm *, bool is_odd)>;

Bytes &input() {
    static Bytes bytes(8 << 20);
    return bytes;
}

Bytes &output() {
    static Bytes bytes(8 << 20);
    return bytes;
}

// The first and then the last rank is the odd one, on a new communicator. A rank whose own part is
// right may get through the call unless `fails_at_once`, but none gets through the next.
void expect_mismatch(ddp_comm *origin, const char *name, bool fails_at_once,
                     const std::vector<std::string> &parts, const Call &call) {
    const int size = ddp_comm_size(origin);
    for (const int odd : {0, size - 1}) {
        const OwnedComm comm = duplicate(origin);
        const bool is_odd = ddp_comm_rank(comm) == odd;
        REQUIRE_OK(barrier(origin));
        ddp_status status = call(comm, is_odd);
        if (status == DDP_OK && !fails_at_once) status = barrier(comm);
        EXPECT_TRUE(fails_with(status, DDP_ERROR_MISMATCH, parts)) << name << ", odd rank " << odd;
    }
}

Call differing_plans(Plan usual, Plan odd) {
    return [=](ddp_comm *comm, bool is_odd) { return Trial(comm, is_odd ? odd : usual).submit(); };
}

class Mismatch : public LayoutTest {};
INSTANTIATE_LAYOUTS(Mismatch, "aaa", "ab", "abcd", "aabbc");

TEST_P(Mismatch, OfAnyArgumentShowsBothSidesOnEveryRank) {
    run([](OwnedComm &comm, int) {
        // Counts this far apart would make the ranks choose different algorithms.
        const size_t counts[][2] = {{200000, 3}, {3, 200000}, {0, 77}, {5001, 5000}};
        for (const Kind kind :
             {ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALLGATHER, GATHER, SCATTER, ALLTOALL}) {
            for (const auto &[usual, odd] : counts) {
                expect_mismatch(
                    comm, kind_name(kind), true,
                    {std::to_string(usual) + " float32", std::to_string(odd) + " float32"},
                    differing_plans({kind, usual}, {kind, odd}));
            }
        }
        for (const size_t count : {4, 100000}) {
            expect_mismatch(comm, "dtype", true, {"float32", "int32"},
                            differing_plans({ALLTOALL, count}, {ALLTOALL, count, DDP_INT32}));
            expect_mismatch(
                comm, "op", true, {"sum", "max"},
                differing_plans({REDUCE, count}, {REDUCE, count, DDP_FLOAT32, DDP_MAX}));
            for (const Kind kind : {REDUCE, BROADCAST, GATHER, GATHERV, SCATTER, SCATTERV}) {
                expect_mismatch(
                    comm, kind_name(kind), true, {"root 0", "root 1"},
                    differing_plans({kind, count}, {kind, count, DDP_FLOAT32, DDP_SUM, 1}));
            }
            for (int kind = 0; kind < KIND_COUNT; kind++) {
                const auto usual = static_cast<Kind>(kind);
                const auto odd = static_cast<Kind>((kind + 1) % KIND_COUNT);
                expect_mismatch(comm, kind_name(usual), true, {kind_name(usual), kind_name(odd)},
                                differing_plans({usual, count}, {odd, count}));
            }
        }
        expect_mismatch(comm, "label", true, {"loss", "accuracy"}, [](ddp_comm *on, bool is_odd) {
            const ddp_call_options options = label_option(is_odd ? "loss" : "accuracy");
            return ddp_barrier(on, &options, nullptr);
        });
        expect_mismatch(comm, "split", true, {}, [](ddp_comm *on, bool is_odd) {
            ddp_comm *derived = nullptr;
            return is_odd ? barrier(on) : ddp_comm_split(on, 0, 0, &derived);
        });
    });
}

// The sizes agree, so data that is sent ahead would fit. The other ranks wait long enough to get
// it.
TEST_P(Mismatch, LeavesEveryOutputAsItWas) {
    run([](OwnedComm &comm, int) {
        std::fill(input().begin(), input().end(), 1);
        const Bytes before = output();
        for (const auto call : {ddp_gather, ddp_scatter, ddp_broadcast}) {
            expect_mismatch(comm, "dtype", true, {"int32"}, [&](ddp_comm *on, bool is_odd) {
                if (is_odd) sleep_seconds(0.01);
                return call(on, input().data(), output().data(), 200000,
                            is_odd ? DDP_INT32 : DDP_FLOAT32, 0, nullptr, nullptr);
            });
            EXPECT_TRUE(output() == before);
        }
    });
}

TEST_P(Mismatch, ARankThatDestroysItsSetAfterARefusalLeavesTheReason) {
    const Latch has_left;
    run([&](OwnedComm &comm, int rank) {
        Set set(comm, {10});
        if (rank == 0) {
            REQUIRE_OK(ddp_comm_refuse(comm, "the weight is -1"));
            set.destroy();
            has_left.count_down();
            return;
        }
        has_left.wait();
        REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
        ddp_buckets_ready(set, 0);
        sleep_seconds(0.1); // so that the set's channel fails first
        EXPECT_TRUE(fails_with(ddp_buckets_finish(set, nullptr), DDP_ERROR_MISMATCH,
                               {"rank 0", "the weight is -1"}));
    });
}

TEST_P(Mismatch, OfVariableCountsFailsTheCommunicator) {
    run([](OwnedComm &comm, int rank) {
        const size_t counts[][2] = {{10, 9},     {0, 1},      {7, 0},
                                    {300000, 5}, {5, 300000}, {300000, 299999}};
        const void *in = input().data();
        void *out = output().data();
        for (const auto &pair : counts) {
            const std::vector<size_t> usual(size(), pair[0]);
            std::vector<size_t> wrong = usual;
            wrong[1 - std::min(rank, 1)] = pair[1];
            const auto array = [&](bool is_odd) { return is_odd ? wrong.data() : usual.data(); };
            expect_mismatch(comm, "allgatherv", true, {"rank"}, [&](ddp_comm *on, bool is_odd) {
                return ddp_allgatherv(on, in, out, array(is_odd), nullptr, DDP_INT32, nullptr,
                                      nullptr);
            });
            expect_mismatch(comm, "reduce_scatterv", true, {"rank"},
                            [&](ddp_comm *on, bool is_odd) {
                                return ddp_reduce_scatterv(on, in, array(is_odd), nullptr, out,
                                                           DDP_INT32, DDP_SUM, nullptr, nullptr);
                            });
            expect_mismatch(comm, "gatherv", true, {"rank"}, [&](ddp_comm *on, bool is_odd) {
                return ddp_gatherv(on, in, pair[is_odd], out, usual.data(), nullptr, DDP_INT32, 0,
                                   nullptr, nullptr);
            });
            expect_mismatch(comm, "scatterv", true, {"rank"}, [&](ddp_comm *on, bool is_odd) {
                return ddp_scatterv(on, in, usual.data(), nullptr, out, pair[is_odd], DDP_INT32, 0,
                                    nullptr, nullptr);
            });
            expect_mismatch(comm, "alltoallv", true, {"rank"}, [&](ddp_comm *on, bool is_odd) {
                return ddp_alltoallv(on, in, usual.data(), nullptr, out, array(is_odd), nullptr,
                                     DDP_INT32, nullptr, nullptr);
            });
        }
        // The totals agree, so only a comparison of each block can tell.
        std::vector<size_t> rising(size());
        for (int i = 0; i < size(); i++) rising[i] = 10 + i;
        const std::vector<size_t> falling(rising.rbegin(), rising.rend());
        expect_mismatch(comm, "equal totals", true, {"rank"}, [&](ddp_comm *on, bool is_odd) {
            return ddp_allgatherv(on, in, out, is_odd ? rising.data() : falling.data(), nullptr,
                                  DDP_INT32, nullptr, nullptr);
        });
    });
}

TEST_P(Mismatch, ACallThatOneRankHadRefusedTellsTheOthersWhy) {
    run([](OwnedComm &comm, int) {
        for (const size_t count : {1, 200000}) {
            expect_mismatch(comm, "reduce", true, {"in is null"}, [&](ddp_comm *on, bool is_odd) {
                const ddp_status status =
                    ddp_reduce(on, is_odd ? nullptr : input().data(), output().data(), count,
                               DDP_INT32, DDP_SUM, 1, nullptr, nullptr);
                return is_odd && status == DDP_ERROR_ARGUMENT ? barrier(on) : status;
            });
        }
        expect_mismatch(comm, "binding", true, {"not a tensor"}, [](ddp_comm *on, bool is_odd) {
            if (is_odd) REQUIRE_OK(ddp_comm_refuse(on, "not a tensor"));
            return barrier(on);
        });
        expect_mismatch(comm, "split", true, {"colour"}, [](ddp_comm *on, bool is_odd) {
            ddp_comm *derived = nullptr;
            const ddp_status status = ddp_comm_split(on, is_odd ? -2 : 0, 0, &derived);
            return is_odd && status == DDP_ERROR_ARGUMENT ? barrier(on) : status;
        });
        // The odd rank's next call must not pair with the others' group.
        expect_mismatch(comm, "group", true, {"is null"}, [](ddp_comm *on, bool is_odd) {
            const Group group(on);
            float value = 1;
            ddp_allreduce(on, is_odd ? nullptr : &value, &value, 1, DDP_FLOAT32, DDP_SUM,
                          group.options(), nullptr);
            const ddp_status status = group.submit();
            return is_odd && status == DDP_ERROR_ARGUMENT ? sum(on, &value, 1) : status;
        });
    });
}

TEST_P(Mismatch, OfGroupsIsFoundAlthoughTheirTotalsAgree) {
    struct Sum {
        size_t count;
        const char *label = nullptr;
    };
    const std::vector<Sum> groups[][2] = {
        {{{3}, {5}}, {{5}, {3}}},           {{{3}, {5}}, {{8}}},
        {{{3}, {5}}, {{3}, {5}, {0}}},      {{{3}, {5, "a"}}, {{3}, {5, "b"}}},
        {{{3}, {500000}}, {{3}, {500001}}}, {{{500000}, {500000}}, {{500000}}}};
    run([&](OwnedComm &comm, int) {
        for (const auto &pair : groups) {
            const std::string name = "groups " + std::to_string(&pair - groups);
            expect_mismatch(comm, name.c_str(), false, {"rank"}, [&](ddp_comm *on, bool is_odd) {
                const Group group(on);
                unsigned char *data = output().data();
                for (const auto &[count, label] : pair[is_odd]) {
                    ddp_call_options options = label_option(label);
                    options.group = group;
                    REQUIRE_OK(ddp_allreduce(on, data, data, count, DDP_INT32, DDP_SUM, &options,
                                             nullptr));
                    data += 4 * count;
                }
                return group.submit();
            });
        }
    });
}

TEST_P(Mismatch, OfAMessageAndItsReceiveFailsEveryRankAndWritesNothingBeyond) {
    struct Receive {
        size_t sent_count;
        size_t count;
        ddp_dtype dtype;
        const char *label;
        bool accepts_fewer;
        std::vector<std::string> shown;
    };
    const Receive receives[] = {{123, 123, DDP_INT32, "loss", true, {"float32", "int32"}},
                                {0, 0, DDP_INT32, "loss", false, {"float32", "int32"}},
                                {123, 123, DDP_FLOAT32, "norm", true, {"loss", "norm"}},
                                {123, 123, DDP_FLOAT32, nullptr, false, {"loss"}},
                                {123, 456, DDP_FLOAT32, "loss", false, {"123", "456"}},
                                {456, 123, DDP_FLOAT32, "loss", true, {"123", "456"}},
                                {500001, 500000, DDP_FLOAT32, "loss", true, {"500001", "500000"}}};
    run([&](OwnedComm &comm, int rank) {
        std::memset(input().data(), 1, input().size());
        for (const Receive &each : receives) {
            expect_mismatch(comm, "message", false, each.shown, [&](ddp_comm *on, bool is_odd) {
                // Rank 1 sends to the odd rank, which may be itself.
                const std::vector<int64_t> odd = gather_values(comm, is_odd);
                const auto to =
                    static_cast<int>(std::find(odd.begin(), odd.end(), 1) - odd.begin());
                const ddp_call_options as_sent = label_option("loss");
                const ddp_call_options as_received = label_option(each.label);
                auto message = sized<ddp_message>();
                ddp_work *work = nullptr;
                if (rank == 1) {
                    ddp_send(on, input().data(), each.sent_count, DDP_FLOAT32, to, 0, &as_sent,
                             &work);
                }
                if (is_odd) {
                    Bytes out(4 * each.count + 1);
                    EXPECT_EQ(ddp_recv(on, out.data(), each.count, each.dtype, 1, 0,
                                       each.accepts_fewer ? &message : nullptr, &as_received,
                                       nullptr),
                              DDP_ERROR_MISMATCH);
                    EXPECT_EQ(out.back(), 0);
                }
                if (work) wait_and_release(work);
                return barrier(on);
            });
        }
    });
}

} // namespace
