// What link.h promises, for every link.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <random>

#include "link/end.h"
#include "support/census.h"

namespace {

class Link : public testing::TestWithParam<rig_kind> {
  protected:
    static void run(int size, const std::function<void(End &, int rank)> &body,
                    const ProcessOptions &options = {}) {
        const Latch have_joined(size);
        const auto run_rank = [&](int rank) {
            End end(GetParam());
            have_joined.count_down();
            have_joined.wait();
            body(end, rank);
        };
        run_processes(size, run_rank, options);
    }
};
INSTANTIATE_TEST_SUITE_P(Links, Link, testing::Values(RIG_SHM, RIG_TCP, RIG_UCX, RIG_RDMA),
                         name_of_kind);

// The extremes first, then seeded sizes.
Packet numbered(const End &end, int from, int to, size_t number) {
    const uint64_t seed = (from * 8 + to) * 1000 + number;
    std::minstd_rand random(seed);
    random.discard(2);
    size_t head = 1 + random() % LINK_HEAD_BYTES;
    size_t body = (random() % end.packet_limit()) >> random() % 16;
    if (number < 4) {
        head = number & 1 ? LINK_HEAD_BYTES : 1;
        body = number & 2 ? end.packet_limit() : 0;
    }
    return {noise(~seed, head), noise(seed, body)};
}

void expect_numbered(End &end, int from, int to, size_t count) {
    ASSERT_EQ(end.received[from].size(), count);
    for (size_t i = 0; i < count; i++) {
        ASSERT_TRUE(end.received[from][i] == numbered(end, from, to, i)) << "packet " << i;
    }
}

TEST_P(Link, PacketsArriveWholeOnceAndInOrder) {
    run(3, [](End &end, int rank) {
        constexpr size_t count = 200;
        const int peers[] = {(rank + 1) % 3, (rank + 2) % 3};
        EXPECT_GE(end.packet_limit(), 4096U);
        for (size_t i = 0; i < count; i++) {
            for (const int peer : peers) {
                ASSERT_NE(end.send(peer, numbered(end, rank, peer, i)), LINK_FAILED);
            }
        }
        for (const int peer : peers) {
            end.await([&] { return end.received[peer].size() >= count && end.has_all_back(); });
            expect_numbered(end, peer, rank, count);
        }
    });
}

TEST_P(Link, IsBusyWhileThePeerDoesNotReadAndLosesNothing) {
    const Latch have_greeted(2), has_stopped, is_full;
    run(2, [&](End &end, int rank) {
        end.greet(1 - rank);
        end.meet(have_greeted);
        if (rank == 0) {
            has_stopped.wait();
            const size_t count = end.fill(1);
            is_full.count_down();
            end.send(1, {"end", std::to_string(count)});
            end.await([&] { return end.has_all_back(); });
            EXPECT_EQ(end.succeeded, static_cast<int>(count) + 1);
            return;
        }
        has_stopped.count_down();
        is_full.wait();
        const std::vector<Packet> &got = end.received[0];
        end.await([&] { return !got.empty() && got.back().head == "end"; });
        ASSERT_EQ(got.back().body, std::to_string(got.size() - 1));
        for (size_t i = 0; i + 1 < got.size(); i++) ASSERT_TRUE(got[i] == end.largest(i));
        end.await_loss(0);
    });
}

TEST_P(Link, WhatIsDoneOutlivesItsSenderAndComesBeforeTheLoss) {
    for (const bool destroys : {true, false}) {
        run(2, [&](End &end, int rank) {
            constexpr size_t count = 60;
            if (rank == 0) {
                for (size_t i = 0; i < count; i++) end.send(1, numbered(end, 0, 1, i));
                end.await([&] { return end.has_all_back(); });
                if (!destroys) _exit(0);
                return;
            }
            // Answers, which reach the sender also after its end, must not cost its packets.
            end.await([&] { return end.try_send(0, {"answer", ""}) == LINK_FAILED; }, 0);
            const link_loss how = end.await_loss(0).how;
            if (!destroys) EXPECT_EQ(how, LOSS_ABRUPT);
            expect_numbered(end, 0, 1, count);
        });
    }
}

// The receiver reads nothing until its late answer has met the sender's closed socket.
TEST_P(Link, WhatIsDoneOutlivesItsSenderAlsoIfThePeerWasNotReading) {
    const Latch have_greeted(2), has_stopped;
    const Shared<std::atomic<int>> done;
    const Latch is_leaving;
    run(2, [&](End &end, int rank) {
        end.greet(1 - rank);
        end.meet(have_greeted);
        if (rank == 0) {
            has_stopped.wait();
            end.send(1, {"small", ""});
            end.fill(1);
            *done = end.succeeded;
            is_leaving.count_down();
            _exit(0);
        }
        has_stopped.count_down();
        is_leaving.wait();
        sleep_seconds(0.05);
        end.try_send(0, {"answer", ""});
        sleep_seconds(0.01);
        end.await_loss(0);
        if (GetParam() != RIG_RDMA) EXPECT_GT(*done, 0); // that one waits for the receiver
        EXPECT_GE(static_cast<int>(end.received[0].size()), *done);
    });
}

TEST_P(Link, TellsADestroyedLinkFromAKilledRankAndGoesOnWithTheOthers) {
    const Latch have_greeted(4), have_gone_on(2);
    const auto body = [&](End &end, int rank) {
        for (int peer = 0; peer < 4; peer++) {
            if (peer != rank) end.greet(peer);
        }
        end.meet(have_greeted);
        if (rank == 2) return;
        if (rank == 3) raise(SIGKILL);
        EXPECT_EQ(end.await_loss(2).how, LOSS_ORDERLY);
        EXPECT_EQ(end.await_loss(3).how, LOSS_ABRUPT);
        EXPECT_PRED2(contains, end.lost[3].why, "killed");
        for (const int gone : {2, 3}) EXPECT_EQ(end.try_send(gone, {"late", ""}), LINK_FAILED);
        end.greet(1 - rank);
        end.meet(have_gone_on);
    };
    run(4, body, {/*killed=*/{3}});
}

TEST_P(Link, AProbeFindsThatARankWentBeforeTheFirstContact) {
    const Latch has_left;
    run(2, [&](End &end, int rank) {
        if (rank == 1) {
            end.destroy();
            has_left.count_down();
            return;
        }
        has_left.wait();
        EXPECT_NE(end.await_loss(1).how, LOSS_ABRUPT);
    });
}

// With a packet half written, the write fails before the end of the connection is read.
TEST_P(Link, GivesBackWhatItHeldForAPeerThatLeavesWithoutReading) {
    for (const bool destroys : {true, false}) {
        const Latch have_greeted(2), has_stopped, is_full, has_left;
        run(2, [&](End &end, int rank) {
            end.greet(1 - rank);
            end.meet(have_greeted);
            if (rank == 1) {
                has_stopped.count_down();
                is_full.wait();
                if (destroys) end.destroy();
                has_left.count_down();
                _exit(0);
            }
            has_stopped.wait();
            const int count = static_cast<int>(end.fill(1));
            is_full.count_down();
            has_left.wait();
            end.await_loss(1);
            EXPECT_EQ(end.succeeded + end.failed, count);
        });
    }
}

TEST_P(Link, NeitherCutNorDestroyWaitsForAPeerThatIsStuck) {
    for (const bool cuts : {true, false}) {
        const Latch have_greeted(2), has_stopped, has_given_up, has_sent;
        run(2, [&](End &end, int rank) {
            end.greet(1 - rank);
            end.meet(have_greeted);
            if (rank == 1) {
                has_stopped.count_down();
                has_given_up.wait();
                end.try_send(0, {"too late", ""});
                has_sent.count_down();
                end.await_loss(0);
                const std::vector<Packet> &got = end.received[0];
                for (size_t i = 0; i < got.size(); i++) ASSERT_TRUE(got[i] == end.largest(i));
                return;
            }
            has_stopped.wait();
            end.fill(1);
            cuts ? end.cut(1, "was given up") : end.destroy();
            has_given_up.count_down();
            if (!cuts) return;
            EXPECT_TRUE(end.has_all_back());
            EXPECT_EQ(end.lost.at(1).why, "was given up");
            EXPECT_EQ(end.try_send(1, {"more", ""}), LINK_FAILED);
            has_sent.wait();
            for (int i = 0; i < 10; i++) end.progress();
            EXPECT_TRUE(end.received[1].empty());
        });
    }
}

TEST_P(Link, ASleeperWakesForAPacketAndForRoomToSend) {
    const Latch is_full;
    run(2, [&](End &end, int rank) {
        const auto sleep_until = [&](const std::function<bool()> &is_met) {
            while (!is_met()) ASSERT_TRUE(rig_sleep(end.parts(), 20));
        };
        // The first of these also opens the connection.
        for (size_t i = 0; i < 100; i++) {
            if (rank == 1) sleep_until([&] { return end.received[0].size() > i; });
            sleep_until([&] { return end.try_send(1 - rank, {"ping", ""}) != LINK_BUSY; });
            if (rank == 0) sleep_until([&] { return end.received[1].size() > i; });
        }
        if (rank == 1) {
            is_full.wait();
            sleep_seconds(0.05);
            end.await_loss(0);
            return;
        }
        end.fill(1);
        is_full.count_down();
        sleep_until([&] { return end.try_send(1, end.largest(0)) != LINK_BUSY; });
    });
}

TEST_P(Link, AnIdleLinkLetsItsUserSleep) {
    const Latch have_slept(2);
    run(2, [&](End &end, int rank) {
        end.greet(1 - rank);
        int wakings = 0;
        while (rig_sleep(end.parts(), 0.05)) ASSERT_LT(++wakings, 100);
        end.meet(have_slept);
    });
}

TEST_P(Link, ExposesOnlyItsOwnMemoryAndAPeerPullsAnyPartOfThat) {
    run(2, [](End &end, int rank) {
        const std::string content = noise(1, end.link()->pull_limit + 5000);
        const link_functions &call = *end.link()->functions;
        link_ticket ticket;
        void *exposure = nullptr;
        EXPECT_FALSE(call.expose(end.link(), content.data(), content.size(), &ticket, &exposure));
        char *block = static_cast<char *>(rig_allocate(end.parts(), content.size() + 3));
        // Over TCP, packets are the faster way.
        const bool is_exposed =
            call.expose(end.link(), block + 3, content.size(), &ticket, &exposure);
        EXPECT_EQ(is_exposed, GetParam() == RIG_SHM || GetParam() == RIG_RDMA);
        if (is_exposed && rank == 0) {
            content.copy(block + 3, content.size());
            end.send(1, packet_of(ticket));
            end.await_loss(1);
        } else if (is_exposed) {
            end.await([&] { return !end.received[0].empty(); });
            std::string outside(content.size(), 0);
            for (char *target : {block, outside.data()}) {
                for (const size_t bytes : {size_t{1}, size_t{4097}, end.link()->pull_limit}) {
                    const size_t offset = content.size() - bytes;
                    end.pull(0, ticket_in(end.received[0][0]), offset, target, bytes);
                    end.await([&] { return end.has_all_back(); });
                    EXPECT_EQ(std::memcmp(target, &content[offset], bytes), 0) << bytes;
                }
            }
            EXPECT_EQ(end.succeeded, 6);
        }
        if (is_exposed) call.conceal(end.link(), exposure);
        rig_free(block);
    });
}

} // namespace
