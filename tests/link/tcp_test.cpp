// What only the link over plain sockets does: its port, its greeting, and bodies that land in
// place.
#include <netinet/in.h>
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <deque>

#include "link/end.h"
#include "support/census.h"

extern "C" {
#include "link/tcp/card.h"
}

namespace {

template <typename Struct> std::string bytes_of(const Struct &value) {
    return {reinterpret_cast<const char *>(&value), sizeof value};
}

// Calls rank 0's port by hand, from rank 0's own process, which serves the link after each write.
class Caller {
  public:
    explicit Caller(End &end) : end_(end), fd_(socket(AF_INET, SOCK_STREAM, 0)) {
        sockaddr_in at{};
        at.sin_family = AF_INET;
        at.sin_port = htons(rig_port(end.parts(), 0));
        at.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        EXPECT_EQ(connect(fd_, reinterpret_cast<sockaddr *>(&at), sizeof at), 0);
        serve();
    }
    ~Caller() { close(fd_); }
    Caller(const Caller &) = delete;
    Caller &operator=(const Caller &) = delete;

    tcp_greeting greeting(int rank) const {
        tcp_greeting made = {TCP_FORMAT, rank, {}};
        std::memcpy(&made.key, rig_key(end_.parts(), 0), sizeof made.key);
        return made;
    }

    void say(const std::string &bytes) {
        EXPECT_EQ(send(fd_, bytes.data(), bytes.size(), MSG_NOSIGNAL), ssize_t(bytes.size()));
        serve();
    }

    bool has_news() const {
        pollfd watched = {fd_, POLLIN, 0};
        return poll(&watched, 1, 0) > 0;
    }

    // Empty if the link hangs up.
    std::string hear() {
        end_.await([&] { return has_news(); });
        std::string heard(1000, 0);
        heard.resize(std::max<ssize_t>(recv(fd_, heard.data(), heard.size(), 0), 0));
        return heard;
    }

    void pose_as_rank_1() {
        say(bytes_of(greeting(1)));
        ASSERT_EQ(hear().size(), sizeof(tcp_greeting));
    }

  private:
    void serve() {
        end_.link()->functions->probe(end_.link(), -1);
        for (int i = 0; i < 3; i++) end_.progress();
    }

    End &end_;
    int fd_;
};

std::string framed(const Packet &sent) {
    return bytes_of(tcp_frame{uint32_t(sent.head.size()), uint32_t(sent.body.size())}) + sent.head +
           sent.body;
}

void run_on_rank_0(const std::function<void(End &)> &body) {
    const Latch has_finished;
    run_processes(2, [&](int rank) {
        End end(RIG_TCP);
        if (rank == 1) return has_finished.wait();
        const std::shared_ptr<void> at_end(nullptr, [&](void *) { has_finished.count_down(); });
        body(end);
    });
}

TEST(TcpLink, TwoRanksHaveOneConnectionAlsoIfBothCallAndOthersNone) {
    const Latch have_counted(4), have_called(2), have_talked(4), have_counted_again(4);
    run_processes(4, [&](int rank) {
        End end(RIG_TCP);
        const int before = take_census().descriptors;
        have_counted.count_down();
        have_counted.wait();
        if (rank < 2) {
            end.link()->functions->probe(end.link(), 1 - rank);
            have_called.count_down();
            have_called.wait();
            for (int i = 0; i < 5; i++) end.greet(1 - rank);
        }
        end.meet(have_talked);
        end.await([&] { return take_census().descriptors == before + (rank < 2); });
        end.meet(have_counted_again);
    });
}

TEST(TcpLink, ACallerWithoutTheKeyOrARankIsSentAwayAndChangesNothing) {
    run_on_rank_0([](End &end) {
        const std::function<void(tcp_greeting &)> changes[] = {
            [](tcp_greeting &sent) { sent.key.bytes[31] ^= 1; },
            [](tcp_greeting &sent) { sent.format++; }, [](tcp_greeting &sent) { sent.rank = -1; },
            [](tcp_greeting &sent) { sent.rank = 0; }, [](tcp_greeting &sent) { sent.rank = 2; }};
        for (const auto &change : changes) {
            Caller stranger(end);
            tcp_greeting sent = stranger.greeting(1);
            change(sent);
            stranger.say(bytes_of(sent) + framed({"head", "body"}));
            EXPECT_EQ(stranger.hear(), "");
        }
        EXPECT_TRUE(end.received.empty() && end.lost.empty());
        Caller(end).pose_as_rank_1();
    });
}

TEST(TcpLink, SilentCallersTakeBoundedRoomAndKeepNoRankOut) {
    run_on_rank_0([](End &end) {
        std::deque<Caller> silent;
        for (int i = 0; i < 100; i++) silent.emplace_back(end);
        EXPECT_EQ(silent[50].hear(), "");
        EXPECT_FALSE(silent.back().has_news());
        Caller(end).pose_as_rank_1();
    });
}

TEST(TcpLink, ARankThatWasPushedOutBeforeItsGreetingCallsAgain) {
    const Latch has_called, is_pushed_out;
    run_processes(2, [&](int rank) {
        End end(RIG_TCP);
        if (rank == 1) {
            end.link()->functions->probe(end.link(), 0);
            has_called.count_down();
            is_pushed_out.wait();
            return end.greet(0);
        }
        has_called.wait();
        std::deque<Caller> silent;
        for (int i = 0; i < 50; i++) silent.emplace_back(end);
        is_pushed_out.count_down();
        end.await([&] { return !end.received[1].empty(); });
        end.greet(1);
    });
}

// Leaves rank 0's call greeted, but not yet taken by rank 1.
void call_and_greet(End &end) {
    end.link()->functions->probe(end.link(), 1);
    while (rig_sleep(end.parts(), 0.05)) continue;
}

TEST(TcpLink, ACallThatCrossedOursServesIfOursFails) {
    const Latch has_crossed;
    run_processes(2, [&](int rank) {
        End end(RIG_TCP);
        if (rank == 1) return has_crossed.wait();
        call_and_greet(end);
        Caller rival(end);
        rival.say(bytes_of(rival.greeting(1)));
        EXPECT_FALSE(rival.has_news());
        has_crossed.count_down();
        EXPECT_EQ(rival.hear().size(), sizeof(tcp_greeting));
        EXPECT_TRUE(end.lost.empty());
    });
}

TEST(TcpLink, ARankWithNoDescriptorForTheCallThatCountsSaysSo) {
    const Latch has_called, has_given_up;
    run_processes(2, [&](int rank) {
        End end(RIG_TCP);
        if (rank == 0) {
            call_and_greet(end);
            has_called.count_down();
            return end.await([&] { return has_given_up.is_open(); });
        }
        has_called.wait();
        end.link()->functions->probe(end.link(), 0);
        rlimit before{};
        getrlimit(RLIMIT_NOFILE, &before);
        const rlimit none = {1, before.rlim_max}; // with 0, poll would refuse to work
        ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &none), 0);
        end.await([&] { return end.lost.count(0); });
        setrlimit(RLIMIT_NOFILE, &before);
        EXPECT_PRED2(contains, end.lost[0].why, "ulimit -n");
        has_given_up.count_down();
    });
}

TEST(TcpLink, PacketsAreWholeWhereverTheStreamIsCut) {
    run_on_rank_0([](End &end) {
        Caller rank(end);
        rank.pose_as_rank_1();
        const std::vector<Packet> sent = {{"a", ""}, {"head", noise(1, 30)}, {"bc", "d"}};
        const std::string stream = framed(sent[0]) + framed(sent[1]) + framed(sent[2]);
        for (size_t step = 1; step <= stream.size(); step++) {
            for (size_t at = 0; at < stream.size(); at += step) rank.say(stream.substr(at, step));
            end.await([&] { return end.received[1].size() >= sent.size(); });
            ASSERT_TRUE(end.received[1] == sent) << step;
            end.received.clear();
        }
    });
}

TEST(TcpLink, AFrameOutOfBoundsEndsTheRank) {
    for (const tcp_frame frame : {tcp_frame{0, 1}, tcp_frame{LINK_HEAD_BYTES + 1, 0},
                                  tcp_frame{~0U, 0}, tcp_frame{1, (1 << 20) + 1}}) {
        run_on_rank_0([&](End &end) {
            Caller rank(end);
            rank.pose_as_rank_1();
            rank.say(bytes_of(frame) + noise(0, 2000));
            EXPECT_PRED2(contains, end.await_loss(1).why, "malformed");
            EXPECT_TRUE(end.received.empty());
        });
    }
}

TEST(TcpLink, ABodyGoesToAPlaceThatIsFoundLateAndLeavesOneThatIsTakenBack) {
    run_on_rank_0([](End &end) {
        Caller rank(end);
        rank.pose_as_rank_1();
        const Packet sent = {"head", noise(1, 3000)};
        const std::string stream = framed(sent);
        const size_t front = stream.size() - sent.body.size();
        for (const bool is_taken_back : {false, true}) {
            std::string place(3000, '.');
            end.received.clear();
            rank.say(stream.substr(0, front + 1000));
            end.place_for = [&](const packet &) { return place.data(); };
            rank.say(stream.substr(front + 1000, 1000));
            end.await([&] { return place.compare(0, 2000, sent.body, 0, 2000) == 0; });
            if (is_taken_back) end.place_for = nullptr;
            rank.say(stream.substr(front + 2000));
            end.await([&] { return !end.received[1].empty(); });
            EXPECT_EQ(place.substr(2000),
                      is_taken_back ? std::string(1000, '.') : sent.body.substr(2000));
            end.place_for = nullptr;
        }
    });
}

TEST(TcpLink, WhatIsTakenBackStillArrivesAsItWas) {
    const Latch have_greeted(2), has_taken_back;
    const Shared<std::atomic<size_t>> count;
    run_processes(2, [&](int rank) {
        End end(RIG_TCP);
        end.greet(1 - rank);
        have_greeted.count_down();
        have_greeted.wait();
        if (rank == 0) {
            *count = end.fill(1);
            end.take_all_back();
            EXPECT_TRUE(end.has_all_back());
            has_taken_back.count_down();
            end.await_loss(1);
            return;
        }
        has_taken_back.wait();
        end.await([&] { return end.received[0].size() == *count; });
        for (size_t i = 0; i < *count; i++) EXPECT_TRUE(end.received[0][i] == end.largest(i));
    });
}

TEST(TcpLink, TriesFirstTheAddressesThatAreNearestToItsOwn) {
    const auto ipv4 = [](unsigned char a, unsigned char b, unsigned char c) {
        return ip_address{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF, a, b, c, 1}};
    };
    const tcp_card own = {TCP_FORMAT, 1, 1, {}, {ipv4(10, 2, 0)}};
    tcp_card theirs = {TCP_FORMAT, 1, 3, {}, {ipv4(192, 168, 0), ipv4(10, 1, 0), ipv4(10, 2, 7)}};
    tcp_card_sort(&theirs, &own);
    EXPECT_TRUE(ip_equal(theirs.addresses[0], ipv4(10, 2, 7)));
    EXPECT_TRUE(ip_equal(theirs.addresses[1], ipv4(10, 1, 0)));
    EXPECT_TRUE(ip_equal(theirs.addresses[2], ipv4(192, 168, 0)));
}

} // namespace
