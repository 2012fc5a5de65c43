// How ranks are grouped into hosts. tests/hosts has real networks.
#include <unistd.h>

#include <csignal>

#include "control/joining.h"
#include "control/pretend.h"

extern "C" {
#include "base/limits.h"
#include "base/log.h"
#include "control/network.h"
#include "control/root.h"
}

namespace {

TEST(Hosts, AreTheRanksThatCanShareMemory) {
    const Port port;
    const FolderStore store;
    const std::vector<int> machines = {0, 1, 2, 1, 0, 1};
    // The second time, the store holds all that the first left behind.
    for (const bool by_store : {false, true, true}) {
        run_processes(6, [&](int rank) {
            setenv("LIBDDP_INTERFACE", "lo", 1);
            pretend_machine(machines[rank]);
            const auto options =
                by_store ? in(store.callbacks(), rank, 6) : at(port.address(), rank, 6);
            EXPECT_EQ(join_as(rank, 6, options).hosts, machines);
        });
    }
}

TEST(Hosts, ManyGetTheMembersThroughRelays) {
    const Port port;
    run_processes(40, [&](int rank) {
        pretend_machine(rank % 20);
        setenv("LIBDDP_TOKEN", "secret", 1);
        for (int round = 0; round < 3 && !HasFailure(); round++) {
            EXPECT_EQ(join_as(rank, 40, at(port.address(), rank, 40), round).hosts.at(39), 19);
        }
    });
}

TEST(Hosts, TheSettingSplitsEachMachineByItself) {
    const Port port;
    run_processes(6, [&](int rank) {
        pretend_machine(rank / 3);
        if (rank < 3) setenv("LIBDDP_HOST_RANKS", "2", 1);
        EXPECT_EQ(join_as(rank, 6, at(port.address(), rank, 6)).hosts,
                  (std::vector<int>{0, 0, 2, 3, 3, 3}));
    });
}

TEST(Hosts, NoneHasMoreRanksThanTheLimit) {
    const int size = 3 * LIMIT_HOST_RANKS;
    std::vector<job_member> members(size);
    std::vector<seat> seats(size);
    for (int rank = 0; rank < size; rank++) {
        seats[rank].porter = rank % 2;
        seats[rank].host_ranks = LIMIT_HOST_RANKS;
    }
    exchange task{};
    task.members = members.data();
    const auto self = std::make_unique<root>();
    self->task = &task;
    self->size = size;
    self->seats = seats.data();
    ASSERT_TRUE(root_form_hosts(self.get()));
    std::map<int, int> counts;
    for (const job_member &member : members) counts[member.host_id]++;
    EXPECT_EQ(counts, (std::map<int, int>{{0, 1024}, {1, 1024}, {2048, 512}, {2049, 512}}));

    wire_message message;
    arrival news{0, LIMIT_HOST_RANKS + 1, {FAMILY_ANY, 0, {}, {}, TRANSPORT_AUTO, false}};
    wire_write_arrival(&message, &news);
    EXPECT_FALSE(wire_read_arrival(&message, &news));
}

TEST(Hosts, UseUcxIfAllHaveRdmaOrOneAsksForIt) {
    struct Case {
        bool has_rdma[2];
        transport_choice asked;
        bool uses_ucx;
    };
    const settings config{};
    for (const Case each :
         {Case{{true, true}, TRANSPORT_AUTO, true}, Case{{true, false}, TRANSPORT_AUTO, false},
          Case{{false, true}, TRANSPORT_AUTO, false}, Case{{true, true}, TRANSPORT_TCP, false},
          Case{{false, false}, TRANSPORT_UCX, true}}) {
        wire_message message;
        arrival news{0, 1, {FAMILY_ANY, 0, {}, {}, each.asked, each.has_rdma[1]}};
        wire_write_arrival(&message, &news);
        ASSERT_TRUE(wire_read_arrival(&message, &news));
        const network_offer offers[] = {{FAMILY_ANY, 0, {}, {}, TRANSPORT_AUTO, each.has_rdma[0]},
                                        news.offer};
        network_order order;
        ASSERT_EQ(network_decide(&config, offers, 2, &order), DDP_OK);
        EXPECT_EQ(order.root.uses_ucx, each.uses_ucx);
    }
}

TEST(Hosts, ADeathOnAnotherMachineIsNamed) {
    const Port port;
    const Latch seated(2);
    ProcessOptions expected;
    expected.killed = {2};
    const auto body = [&](int rank) {
        pretend_machine(rank > 0);
        setenv("LIBDDP_LATE_WARNING", "0.2", 1);
        static const Latch *counted = &seated;
        static int own_rank = rank;
        // Only a rank with a seat is told who is late.
        log_set_callback(
            [](void *, ddp_log_level, const char *) {
                counted->count_down();
                if (own_rank != 2) return;
                counted->wait();
                raise(SIGKILL);
            },
            nullptr);
        if (rank == 0) setenv("LIBDDP_LATE_WARNING", "100", 1);
        if (rank > 0) close(port.connect_when_listening());
        expect_failure(try_join(at(port.address(), rank, 4)), DDP_ERROR_PEER_LOST,
                       {"rank 2 (", "exited"});
    };
    run_processes(3, body, expected);
}

} // namespace
