// The user of a link. It records the events, and fails the test for any that break link.h's rules.
#ifndef DDP_TESTS_LINK_END_H
#define DDP_TESTS_LINK_END_H

#include <gtest/gtest.h>

#include <list>
#include <map>
#include <vector>

#include "support/processes.h"

extern "C" {
#include "link/rig.h"
}

struct Packet {
    std::string head, body;
    bool operator==(const Packet &other) const { return head == other.head && body == other.body; }
};

// Bytes that differ for each seed and at each offset.
std::string noise(uint64_t seed, size_t bytes);

class End {
  public:
    struct Loss {
        link_loss how;
        std::string why;
    };

    explicit End(rig_kind kind, const char *rdma_folder = nullptr);
    ~End() { destroy(); }
    End(const End &) = delete;
    End &operator=(const End &) = delete;
    void destroy();

    rig *parts() const { return rig_; }
    transport *link() const { return rig_link(rig_); }
    size_t packet_limit() const { return link()->packet_limit; }

    link_result try_send(int peer, const Packet &sent);
    // Waits while the link is busy.
    link_result send(int peer, const Packet &sent);
    // Sends the largest packets until the peer, which must not be reading, takes no more.
    size_t fill(int peer);
    Packet largest(uint64_t seed) const;
    link_result pull(int peer, const link_ticket &ticket, size_t offset, void *target,
                     size_t bytes);

    void progress();
    void take_all_back();
    void cut(int peer, const char *why);
    // Throws after a long time. A peer that is named is probed meanwhile.
    void await(const std::function<bool()> &is_met, int peer = -1);
    const Loss &await_loss(int peer);
    // Each sends the other a packet, which is then forgotten.
    void greet(int peer);
    // Counts down, and serves the link until the others have too.
    void meet(const Latch &all);
    bool has_all_back() const { return taken_.empty(); }

    std::function<void *(const packet &coming)> place_for;
    std::map<int, std::vector<Packet>> received;
    std::map<int, Loss> lost;
    int succeeded = 0, failed = 0; // sends and pulls that are over

  private:
    struct Taken {
        int peer;
        std::string body;
    };

    link_result account(link_result result);
    static void on_packet(void *user, int peer, const packet *arrived);
    static void *find_place(void *user, int peer, const packet *coming);
    static void on_done(void *user, void *token, bool has_succeeded);
    static void on_lost(void *user, int peer, link_loss how, const char *why);

    rig *rig_ = nullptr;
    bool expects_events_ = true;
    std::list<Taken> taken_;
};

// A ticket as the body of a packet, and back.
Packet packet_of(const link_ticket &ticket);
link_ticket ticket_in(const Packet &sent);

std::string name_of_kind(const testing::TestParamInfo<rig_kind> &kind);

#endif
