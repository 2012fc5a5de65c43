#include "link/end.h"

#include <algorithm>
#include <chrono>
#include <cstring>

extern "C" {
#include "base/status.h"
}

std::string noise(uint64_t seed, size_t bytes) {
    std::string made(bytes + sizeof seed, 0);
    for (size_t at = 0; at < bytes; at += sizeof seed) {
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        std::memcpy(&made[at], &seed, sizeof seed);
    }
    made.resize(bytes);
    return made;
}

End::End(rig_kind kind, const char *rdma_folder) {
    if (rig_open(kind, rdma_folder, &rig_) != DDP_OK) {
        const std::string message = status_message();
        destroy();
        throw std::runtime_error(message);
    }
    static const link_events events = {on_packet, find_place, on_done, on_lost};
    link()->events = &events;
    link()->user = this;
}

void End::destroy() {
    expects_events_ = false;
    if (rig_) rig_close(rig_);
    rig_ = nullptr;
}

link_result End::account(link_result result) {
    expects_events_ = true;
    if (result != LINK_TAKEN) taken_.pop_back();
    succeeded += result == LINK_DONE;
    return result;
}

// Neither part is aligned, and each is freed as early as the rules allow.
link_result End::try_send(int peer, const Packet &sent) {
    const std::string head = "?" + sent.head;
    Taken &kept = taken_.emplace_back(Taken{peer, "?" + sent.body});
    const packet parts = {&head[1], sent.head.size(), &kept.body[1], sent.body.size()};
    expects_events_ = false;
    return account(link()->functions->send(link(), peer, &parts, &kept));
}

link_result End::send(int peer, const Packet &sent) {
    link_result result = LINK_BUSY;
    await([&] { return (result = try_send(peer, sent)) != LINK_BUSY; });
    return result;
}

Packet End::largest(uint64_t seed) const {
    return {noise(~seed, LINK_HEAD_BYTES), noise(seed, packet_limit())};
}

size_t End::fill(int peer) {
    size_t count = 0;
    for (int refusals = 0; refusals < 20;) {
        if (count * packet_limit() > 256 << 20) throw std::runtime_error("the link is never busy");
        if (try_send(peer, largest(count)) == LINK_BUSY) {
            refusals++;
            sleep_seconds(0.001);
            progress();
        } else {
            refusals = 0;
            count++;
        }
    }
    return count;
}

link_result End::pull(int peer, const link_ticket &ticket, size_t offset, void *target,
                      size_t bytes) {
    Taken &kept = taken_.emplace_back(Taken{peer, ""});
    expects_events_ = false;
    return account(link()->functions->pull(link(), peer, &ticket, offset, target, bytes, &kept));
}

void End::progress() { link()->functions->progress(link()); }

void End::take_all_back() {
    for (size_t left = taken_.size(); left > 0; left--)
        link()->functions->take_back(link(), taken_.front().peer, &taken_.front());
}

void End::cut(int peer, const char *why) { link()->functions->cut(link(), peer, why); }

void End::await(const std::function<bool()> &is_met, int peer) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    while (!is_met()) {
        if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("waited in vain");
        if (!rig_sleep(rig_, 0.002)) link()->functions->probe(link(), peer);
    }
}

const End::Loss &End::await_loss(int peer) {
    await([&] { return lost.count(peer); }, peer);
    return lost[peer];
}

void End::greet(int peer) {
    send(peer, {"hello", ""});
    await([&] { return !received[peer].empty() && has_all_back(); });
    EXPECT_EQ(received[peer].front().head, "hello");
    received[peer].erase(received[peer].begin());
    succeeded = 0;
}

void End::meet(const Latch &all) {
    all.count_down();
    await([&] { return all.is_open(); });
}

void End::on_packet(void *user, int peer, const packet *arrived) {
    End &self = *static_cast<End *>(user);
    EXPECT_TRUE(self.expects_events_);
    EXPECT_FALSE(self.lost.count(peer)) << "a packet came after on_lost";
    self.received[peer].push_back(
        {{static_cast<const char *>(arrived->head), arrived->head_bytes},
         {static_cast<const char *>(arrived->body), arrived->body_bytes}});
}

void *End::find_place(void *user, int, const packet *coming) {
    End &self = *static_cast<End *>(user);
    EXPECT_TRUE(self.expects_events_);
    return self.place_for ? self.place_for(*coming) : nullptr;
}

void End::on_done(void *user, void *token, bool has_succeeded) {
    End &self = *static_cast<End *>(user);
    EXPECT_TRUE(self.expects_events_);
    const auto found = std::find_if(self.taken_.begin(), self.taken_.end(),
                                    [&](const Taken &each) { return &each == token; });
    ASSERT_NE(found, self.taken_.end()) << "on_done for something that the link does not hold";
    std::fill(found->body.begin(), found->body.end(), '!');
    self.taken_.erase(found);
    (has_succeeded ? self.succeeded : self.failed)++;
}

void End::on_lost(void *user, int peer, link_loss how, const char *why) {
    End &self = *static_cast<End *>(user);
    EXPECT_TRUE(self.expects_events_);
    EXPECT_TRUE(self.lost.emplace(peer, Loss{how, why}).second) << "on_lost came twice";
    for (const Taken &each : self.taken_) EXPECT_NE(each.peer, peer) << "on_done is missing";
}

Packet packet_of(const link_ticket &ticket) {
    return {"ticket", {reinterpret_cast<const char *>(ticket.bytes), ticket.length}};
}

link_ticket ticket_in(const Packet &sent) {
    link_ticket ticket = {sent.body.size(), {}};
    std::memcpy(ticket.bytes, sent.body.data(), ticket.length);
    return ticket;
}

std::string name_of_kind(const testing::TestParamInfo<rig_kind> &kind) {
    const char *const names[] = {"shm", "tcp", "ucx", "rdma"};
    return names[kind.param];
}
