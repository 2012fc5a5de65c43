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
        End end(RIG_UCX);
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
        End end(RIG_UCX, folder.c_str());
        EXPECT_GE(starts.count(), 2);
        end.greet(1 - rank);
    });
    std::filesystem::remove_all(folder);
}

} // namespace
