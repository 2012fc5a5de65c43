// Sends and receives: what arrives, and which message meets which receive.
#include <thread>

#include "core/trial.h"

namespace {

// Small and large messages take different paths, and must still keep their order.
size_t mixed_size(int i) {
    const size_t sizes[] = {8, 300000, 0, 5000, 40, 70000};
    return sizes[i % 6];
}

struct Received {
    Bytes bytes = Bytes(300000);
    ddp_message message = sized<ddp_message>();

    void post(ddp_comm *comm, int from, int tag, ddp_work **work = nullptr) {
        REQUIRE_OK(ddp_recv(comm, bytes.data(), bytes.size(), DDP_UINT8, from, tag, &message,
                            nullptr, work));
    }
    bool is(int from, int tag, const Bytes &sent) const {
        return message.rank == from && message.tag == tag && message.count == sent.size() &&
               std::equal(sent.begin(), sent.end(), bytes.begin());
    }
};

std::vector<Bytes> mixed_messages(int count, int sender = 0) {
    std::vector<Bytes> messages(count);
    for (int i = 0; i < count; i++) messages[i] = pattern(1000 * sender + i, mixed_size(i));
    return messages;
}

class Messages : public LayoutTest {};
INSTANTIATE_LAYOUTS(Messages, "a", "aa", "ab");

// Rank 0 sends to the last rank, which may be itself.
TEST_P(Messages, OfAnySizeAndMemoryArriveWhole) {
    std::vector<size_t> sizes = {40000003};
    for (size_t power = 1; power <= 4 << 20; power *= 2) {
        sizes.insert(sizes.end(), {power - 1, power, power + 1});
    }
    run([&](OwnedComm &comm, int rank) {
        const int last = size() - 1;
        for (size_t i = 0; i < sizes.size(); i++) {
            const size_t bytes = sizes[i];
            const size_t shift = 1 + i % 5;
            const Bytes sent = pattern(i, bytes);
            Buffer in(comm, rank == 0 ? shift + bytes : 0, i % 2);
            Buffer out(comm, rank == last ? shift + bytes + 1 : 0, i / 2 % 2);
            Pending pending;
            if (rank == 0) {
                std::copy(sent.begin(), sent.end(), in.data() + shift);
                REQUIRE_OK(ddp_send(comm, bytes ? in.data() + shift : nullptr, bytes, DDP_UINT8,
                                    last, 7, nullptr, last == 0 ? pending.add() : nullptr));
            }
            if (rank == last) {
                unsigned char *target = out.data() + shift;
                REQUIRE_OK(ddp_recv(comm, bytes ? target : nullptr, bytes, DDP_UINT8, 0, 7, nullptr,
                                    nullptr, nullptr));
                ASSERT_TRUE(std::equal(sent.begin(), sent.end(), target)) << bytes;
                ASSERT_TRUE(target[-1] == 0 && target[bytes] == 0) << bytes;
            }
            pending.expect_all();
            if (rank == 0) ASSERT_TRUE(std::equal(sent.begin(), sent.end(), in.data() + shift));
        }
    });
}

TEST_P(Messages, MayBeShorterThanAReceiveThatAsksForTheCount) {
    run([](OwnedComm &comm, int rank) {
        const ddp_call_options labelled = label_option("activations");
        for (ddp_dtype dtype = DDP_FLOAT32; dtype <= DDP_INT64; dtype++) {
            for (const size_t count : {0, 3, 99999, 100000}) {
                Bytes sent = pattern(dtype, count * ddp_dtype_size(dtype));
                Bytes got(100000 * ddp_dtype_size(dtype));
                auto message = sized<ddp_message>();
                Pending pending;
                if (rank == 0) {
                    REQUIRE_OK(ddp_send(comm, sent.data(), count, dtype, size() - 1, INT32_MAX,
                                        &labelled, pending.add()));
                }
                if (rank == size() - 1) {
                    REQUIRE_OK(ddp_recv(comm, got.data(), 100000, dtype, 0, DDP_ANY_TAG, &message,
                                        &labelled, pending.add()));
                }
                pending.expect_all();
                if (rank != size() - 1) continue;
                EXPECT_EQ(message.count, count);
                EXPECT_EQ(message.tag, INT32_MAX);
                sent.resize(got.size());
                EXPECT_TRUE(got == sent);
            }
        }
    });
}

TEST_P(Messages, AReceiveTakesTheOldestThatFitsItsTag) {
    run([](OwnedComm &comm, int rank) {
        const std::vector<Bytes> sent = mixed_messages(20);
        Pending sends;
        for (int i = 0; i < 20 && rank == 0; i++) {
            REQUIRE_OK(send_bytes(comm, sent[i], size() - 1, i % 4, sends.add()));
        }
        if (rank == size() - 1) {
            Received got;
            for (const int i : {3, 7, 1, 11, 5, 15, 19}) {
                got.post(comm, 0, i % 4);
                EXPECT_TRUE(got.is(0, i % 4, sent[i])) << i;
            }
            for (const int i : {0, 2, 4, 6, 8, 9, 10, 12, 13, 14, 16, 17, 18}) {
                got.post(comm, i % 3 ? 0 : DDP_ANY_RANK, DDP_ANY_TAG);
                EXPECT_TRUE(got.is(0, i % 4, sent[i])) << i;
            }
        }
        sends.expect_all();
    });
}

TEST_P(Messages, GoToTheOldestReceiveThatTheyFit) {
    run([](OwnedComm &comm, int rank) {
        const int receives[6][2] = {{0, 2}, {DDP_ANY_RANK, 1},           {0, DDP_ANY_TAG},
                                    {0, 1}, {DDP_ANY_RANK, DDP_ANY_TAG}, {0, 2}};
        const int tags[] = {1, 1, 2, 2, 1, 2};
        const int taker[] = {1, 2, 0, 4, 3, 5};
        const std::vector<Bytes> sent = mixed_messages(6);
        Received got[6];
        Pending pending;
        for (int i = 0; i < 6 && rank == size() - 1; i++) {
            got[i].post(comm, receives[i][0], receives[i][1], pending.add());
        }
        REQUIRE_OK(barrier(comm));
        for (int i = 0; i < 6 && rank == 0; i++) {
            REQUIRE_OK(send_bytes(comm, sent[i], size() - 1, tags[i]));
        }
        pending.expect_all();
        for (int i = 0; i < 6 && rank == size() - 1; i++) {
            EXPECT_TRUE(got[taker[i]].is(0, tags[i], sent[i])) << i;
        }
    });
}

// The receiver wants the last message first, so no limit on early messages may hold that one back.
TEST_P(Messages, ThousandsMayBePendingAndMeetInReverse) {
    run([](OwnedComm &comm, int rank) {
        constexpr int total = 3000;
        const int peer = size() - 1 - rank;
        std::vector<Bytes> sent(total);
        std::vector<Bytes> got(total);
        for (const bool receives_first : {false, true}) {
            Pending pending;
            for (int i = 0; i < total; i++) {
                sent[i] = pattern(i + receives_first, i % 100 ? i % 900 : 100000);
                got[i].assign(sent[i].size(), 0);
                REQUIRE_OK(receives_first ? recv_bytes(comm, got[i], peer, i, pending.add())
                                          : send_bytes(comm, sent[i], peer, i, pending.add()));
            }
            REQUIRE_OK(barrier(comm));
            for (int i = total - 1; i >= 0; i--) {
                REQUIRE_OK(receives_first ? send_bytes(comm, sent[i], peer, i)
                                          : recv_bytes(comm, got[i], peer, i));
            }
            pending.expect_all();
            EXPECT_TRUE(got == sent);
        }
    });
}

TEST_P(Messages, StayWithinTheirCommunicator) {
    run([](OwnedComm &comm, int rank) {
        const OwnedComm reversed = split(comm, 0, -rank);
        const int peer = size() - 1 - rank;
        const Bytes first = pattern(1, 16);
        const Bytes second = pattern(2, 16);
        Pending sends;
        REQUIRE_OK(send_bytes(comm, first, peer, 0, sends.add()));
        REQUIRE_OK(send_bytes(reversed, second, rank, 0, sends.add()));
        Received got;
        got.post(reversed, DDP_ANY_RANK, DDP_ANY_TAG);
        EXPECT_TRUE(got.is(rank, 0, second));
        got.post(comm, DDP_ANY_RANK, DDP_ANY_TAG);
        EXPECT_TRUE(got.is(peer, 0, first));
        sends.expect_all();
    });
}

class ManySenders : public LayoutTest {};
INSTANTIATE_LAYOUTS(ManySenders, "aaa", "aabbc");

TEST_P(ManySenders, AReceiveFromAnyRankGetsEachSendersMessagesInOrder) {
    run([](OwnedComm &comm, int rank) {
        constexpr int each = 30;
        if (rank != 1) {
            const std::vector<Bytes> sent = mixed_messages(each, rank);
            for (int i = 0; i < each; i++) REQUIRE_OK(send_bytes(comm, sent[i], 1, i));
            return;
        }
        std::vector<int> next(size());
        for (int batch = 0; batch < each * (size() - 1) / 5; batch++) {
            Received five[5];
            Pending pending;
            for (Received &got : five) got.post(comm, DDP_ANY_RANK, DDP_ANY_TAG, pending.add());
            pending.expect_all();
            for (const Received &got : five) {
                const int from = got.message.rank;
                const int i = next.at(from)++;
                ASSERT_TRUE(got.is(from, i, pattern(1000 * from + i, mixed_size(i))));
            }
        }
    });
}

TEST_P(ManySenders, MessagesAndCollectivesDoNotWaitForEachOther) {
    run([](OwnedComm &comm, int rank) {
        const Bytes sent = pattern(1, 1000000);
        Bytes got(sent.size());
        Pending pending;
        // Messages pass a collective that is pending on their sender.
        if (rank > 0) REQUIRE_OK(recv_bytes(comm, got, rank - 1, 0));
        REQUIRE_OK(ddp_barrier(comm, nullptr, pending.add()));
        if (rank < size() - 1) REQUIRE_OK(send_bytes(comm, sent, rank + 1, 0));
        if (rank > 0) EXPECT_TRUE(got == sent);

        // Collectives pass a send and a receive that are pending.
        const int next = (rank + 1) % size();
        const int previous = (rank + size() - 1) % size();
        Bytes early(sent.size());
        Bytes late(sent.size());
        REQUIRE_OK(send_bytes(comm, sent, next, 1, pending.add()));
        REQUIRE_OK(recv_bytes(comm, early, DDP_ANY_RANK, 2, pending.add()));
        run_every_kind(comm, 50000, 1);
        REQUIRE_OK(recv_bytes(comm, late, previous, 1));
        REQUIRE_OK(send_bytes(comm, sent, next, 2));
        pending.expect_all();
        EXPECT_TRUE(early == sent && late == sent);
    });
}

TEST_P(ManySenders, ThreadsBlockInSendsReceivesAndCollectivesAtOnce) {
    run([](OwnedComm &comm, int rank) {
        const std::vector<Bytes> sent = mixed_messages(24);
        std::vector<std::thread> threads;
        for (int tag = 1; tag <= 2; tag++) {
            threads.emplace_back([&, tag] {
                for (const Bytes &message : sent) {
                    EXPECT_EQ(send_bytes(comm, message, (rank + tag) % size(), tag), DDP_OK);
                }
            });
            threads.emplace_back([&, tag] {
                for (const Bytes &message : sent) {
                    Bytes got(message.size());
                    EXPECT_EQ(recv_bytes(comm, got, DDP_ANY_RANK, tag), DDP_OK);
                    EXPECT_TRUE(got == message);
                }
            });
        }
        EXPECT_NO_THROW(run_every_kind(comm, 100000, 2));
        for (std::thread &thread : threads) thread.join();
    });
}

} // namespace
