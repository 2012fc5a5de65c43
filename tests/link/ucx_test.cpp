// What only the link over UCX does: connections and registrations.
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <utility>

#include "link/end.h"

extern "C" {
#include "link/ucx/library.h"
}

namespace {

// Counts the calls to one of UCX's functions, from when it is made.
template <auto function> struct Calls;
template <typename Result, typename... Arguments, Result (*ucx_functions::*function)(Arguments...)>
struct Calls<function> {
    Calls() { real = std::exchange(ucx.*function, call); }
    int count() const { return made; }
    static Result call(Arguments... arguments) {
        made++;
        return real(arguments...);
    }
    static inline Result (*real)(Arguments...);
    static inline int made;
};

TEST(UcxLink, ConnectsOnlyToTheRanksThatItTalksToAndOnlyOnce) {
    const Latch have_talked(4);
    run_processes(4, [&](int rank) {
        End end(RIG_TCP);
        const Calls<&ucx_functions::ucp_ep_create> endpoints;
        for (int i = 0; i < 5 && rank < 2; i++) end.greet(1 - rank);
        end.meet(have_talked);
        EXPECT_EQ(endpoints.count(), rank < 2 ? 2 : 0);
    });
}

TEST(UcxLink, RegistersABlockOnceAndUntilItIsFreed) {
    run_processes(2, [](int rank) {
        End end(RIG_RDMA);
        const Calls<&ucx_functions::ucp_mem_map> maps;
        const Calls<&ucx_functions::ucp_mem_unmap> unmaps;
        const link_functions &call = *end.link()->functions;
        constexpr size_t parts = 20, bytes = 5000;
        char *bucket = static_cast<char *>(rig_allocate(end.parts(), parts * bytes));
        for (size_t i = 0; i < parts; i++) {
            char *part = bucket + i * bytes;
            if (rank == 0) {
                link_ticket ticket;
                void *exposure = nullptr;
                noise(i, bytes).copy(part, bytes);
                ASSERT_TRUE(call.expose(end.link(), part, bytes, &ticket, &exposure));
                end.send(1, packet_of(ticket));
                end.await([&] { return end.received[1].size() > i; });
                call.conceal(end.link(), exposure);
            } else {
                end.await([&] { return end.received[0].size() > i; });
                end.pull(0, ticket_in(end.received[0][i]), 0, part, bytes);
                end.await([&] { return end.has_all_back(); });
                EXPECT_TRUE(std::string(part, bytes) == noise(i, bytes));
                end.send(0, {"pulled", ""});
            }
            sleep_seconds(0.002);
            call.probe(end.link(), -1);
        }
        EXPECT_EQ(maps.count(), 1);
        EXPECT_EQ(unmaps.count(), 0);
        rig_free(bucket);
        end.await([&] { return unmaps.count() == 1 && end.has_all_back(); });
    });
}

TEST(UcxLink, FallsBackToTcpIfUcxDoesNotServeTheKernelsDevices) {
    const auto folder =
        std::filesystem::temp_directory_path() / ("ddp-" + std::to_string(getpid()));
    std::filesystem::create_directories(folder / "pretend_0/ports/1");
    std::ofstream(folder / "pretend_0/ports/1/state") << "4: ACTIVE\n";
    run_processes(2, [&](int rank) {
        ASSERT_EQ(ucx_load(""), DDP_OK);
        const Calls<&ucx_functions::ucp_init_version> starts;
        End end(RIG_TCP, folder.c_str());
        EXPECT_GE(starts.count(), 2);
        end.greet(1 - rank);
    });
    std::filesystem::remove_all(folder);
}

enum Leaving { EXITS, DESTROYS, CUTS };

// The ranks take turns, each one round of progress, and one leaves in place of its last turn.
// Returns whether that was before the connection had opened.
bool leave_while_opening(int turns, int leaver, Leaving how, bool do_both_call) {
    const std::vector<Latch> have_had(turns + 1);
    const Latch have_joined(2), has_opened, has_ended;
    run_processes(2, [&](int rank) {
        End end(RIG_TCP);
        have_joined.count_down();
        have_joined.wait();
        have_had[0].count_down();
        for (int turn = rank; turn < turns; turn += 2) {
            have_had[turn].wait();
            if (rank == 0 || do_both_call) end.try_send(1 - rank, {"first", ""});
            end.progress();
            if (!end.received.empty()) has_opened.count_down();
            have_had[turn + 1].count_down();
        }
        have_had[turns].wait();
        if (rank != leaver) {
            has_ended.wait();
            end.try_send(leaver, {"first", ""});
            EXPECT_TRUE(end.await_loss(leaver).how != LOSS_ORDERLY || how != EXITS);
            return;
        }
        if (how == DESTROYS) end.destroy();
        if (how == CUTS) end.cut(1 - rank, "was given up");
        has_ended.count_down();
        if (how == EXITS) _exit(0);
        for (int i = 0; how == CUTS && i < 5; i++) rig_sleep(end.parts(), 0.001);
    });
    return !has_opened.is_open();
}

class UcxOpening : public testing::TestWithParam<Leaving> {};
INSTANTIATE_TEST_SUITE_P(Ways, UcxOpening, testing::Values(EXITS, DESTROYS, CUTS));

TEST_P(UcxOpening, ARankMayLeaveAtAnyStep) {
    for (const bool do_both_call : {false, true}) {
        bool is_early = true;
        for (int turns = 1; is_early && !HasFailure(); turns++) {
            SCOPED_TRACE(testing::Message() << turns << " turns, both call: " << do_both_call);
            ASSERT_LT(turns, 100);
            for (const int leaver : {0, 1}) {
                is_early = leave_while_opening(turns, leaver, GetParam(), do_both_call);
            }
        }
    }
}

} // namespace
