// A peer whose lengths or offsets are wrong is given up, and nothing is read through them.
#include <cstring>
#include <utility>

#include "link/end.h"

extern "C" {
#include "link/ucx/inbox.h"
#include "link/ucx/library.h"
}

namespace {

// Rank 1 does the damage, and stays until rank 0 has given it up.
void expect_given_up(rig_kind kind, const std::string &why,
                     const std::function<void(End &)> &damage,
                     const std::function<void(End &)> &use = {}) {
    const Latch is_damaged, has_noticed;
    run_processes(2, [&](int rank) {
        End end(kind);
        if (rank == 1) {
            damage(end);
            is_damaged.count_down();
            return end.await([&] { return has_noticed.is_open(); });
        }
        if (kind == RIG_SHM) is_damaged.wait();
        if (use) use(end);
        EXPECT_PRED2(contains, end.await_loss(1).why, why);
        if (!use) EXPECT_TRUE(end.received[1].empty());
        has_noticed.count_down();
    });
}

TEST(Damage, ToATube) {
    struct Change {
        size_t offset;
        uint32_t value;
    };
    enum { WRITTEN = 0, HEAD_BYTES = 256, BODY_BYTES = 260 };
    for (const Change change :
         {Change{WRITTEN, 1 << 30}, Change{WRITTEN, 7}, Change{HEAD_BYTES, LINK_HEAD_BYTES + 1},
          Change{HEAD_BYTES, ~0U}, Change{BODY_BYTES, 40000}, Change{BODY_BYTES, ~0U}}) {
        SCOPED_TRACE(testing::Message() << change.value << " at " << change.offset);
        expect_given_up(RIG_SHM, "damaged", [&](End &end) {
            for (int i = 0; i < 2; i++) end.send(0, end.largest(i));
            std::memcpy(rig_tube(end.parts(), 0) + change.offset, &change.value, 4);
        });
    }
}

TEST(Damage, ToWhereATubeLies) {
    for (const uint64_t offset :
         {1ULL << 40, (128ULL << 20) - 4096, ~0ULL << 12, (1ULL << 20) + 1}) {
        SCOPED_TRACE(offset);
        expect_given_up(RIG_SHM, "cannot be reached",
                        [&](End &end) { rig_announce_tube(end.parts(), 0, offset); });
    }
}

TEST(Damage, ToATicket) {
    struct Change {
        size_t length, offset; // no length leaves the ticket whole
    };
    const auto send_ticket = [](End &end) {
        link_ticket ticket = {100, {}};
        void *exposure = nullptr;
        end.link()->functions->expose(end.link(), rig_allocate(end.parts(), 4096), 4096, &ticket,
                                      &exposure);
        if (!exposure) std::memset(ticket.bytes, 0x7F, ticket.length);
        end.send(0, packet_of(ticket));
    };
    for (const rig_kind kind : {RIG_SHM, RIG_TCP, RIG_UCX, RIG_RDMA}) {
        for (const Change change : {Change{3, 0}, Change{LINK_TICKET_BYTES + 1, 0},
                                    Change{0, size_t{1} << 40}, Change{0, SIZE_MAX - 50}}) {
            SCOPED_TRACE(testing::Message()
                         << kind << ": " << change.length << ", " << change.offset);
            const char *why = kind == RIG_SHM ? "cannot be reached" : "malformed ticket";
            expect_given_up(kind, why, send_ticket, [&](End &end) {
                end.await([&] { return !end.received[1].empty(); });
                link_ticket ticket = ticket_in(end.received[1][0]);
                if (change.length) ticket.length = change.length;
                std::string target(100, '.');
                EXPECT_NE(end.pull(1, ticket, change.offset, target.data(), 100), LINK_DONE);
                end.await_loss(1);
                EXPECT_EQ(target, std::string(100, '.'));
            });
        }
    }
}

std::function<void(ucx_envelope &)> forge;
decltype(ucx.ucp_am_send_nbx) send_message;

void *send_forged(ucx_endpoint *endpoint, unsigned id, const void *header, size_t header_bytes,
                  const void *data, size_t data_bytes, const ucx_request_params *params) {
    ucx_envelope envelope;
    char *place =
        const_cast<char *>(static_cast<const char *>(header)) + header_bytes - sizeof envelope;
    std::memcpy(&envelope, place, sizeof envelope);
    if (envelope.kind == UCX_PACKET) forge(envelope);
    std::memcpy(place, &envelope, sizeof envelope);
    return send_message(endpoint, id, header, header_bytes, data, data_bytes, params);
}

void forge_envelopes(const std::function<void(ucx_envelope &)> &change) {
    forge = change;
    send_message = std::exchange(ucx.ucp_am_send_nbx, send_forged);
}

TEST(Damage, ToAnEnvelope) {
    const std::function<void(ucx_envelope &)> changes[] = {
        [](ucx_envelope &sent) { sent.head_bytes = 60000; },
        [](ucx_envelope &sent) { sent.kind = 99; },
        [](ucx_envelope &sent) { sent.number += UCX_MOST_EARLY + 1; },
        [](ucx_envelope &sent) { sent = {2, 1, UCX_HELLO, sent.sender, sent.token}; }};
    for (const auto &change : changes) {
        expect_given_up(RIG_UCX, "malformed", [&](End &end) {
            forge_envelopes(change);
            end.send(0, {"head", "body"});
        });
    }
    expect_given_up(RIG_UCX, "malformed",
                    [](End &end) { end.send(0, {"head", noise(0, end.packet_limit() + 1)}); });
}

TEST(Damage, PacketsFromNoRankOfTheJobAreIgnoredAndEarlyOnesWaitTheirTurn) {
    run_processes(2, [](int rank) {
        End end(RIG_UCX);
        if (rank == 0) {
            end.await_loss(1);
            EXPECT_EQ(end.received.size(), 1U);
            EXPECT_TRUE(end.received[1] ==
                        std::vector<Packet>({{"g", "6"}, {"f", "5"}, {"e", "4"}}));
            return;
        }
        forge_envelopes([](ucx_envelope &sent) {
            const int32_t senders[] = {-1, 0, 2, 1, 1, 1, 1};
            sent.sender = senders[sent.number];
            sent.token += sent.number == 3;
            sent.number = sent.number < 4 ? 0 : 6 - sent.number;
        });
        for (char i = 0; i < 7; i++) {
            end.send(0, {{static_cast<char>('a' + i)}, {static_cast<char>('0' + i)}});
        }
        end.await([&] { return end.has_all_back(); });
    });
}

} // namespace
