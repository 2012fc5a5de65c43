// Long runs hold no more at their end than after their start. scripts/campaign runs them in full.
#include "core/layouts.h"
#include "support/census.h"

namespace {

class Endurance : public LayoutTest {
  protected:
    static bool is_one_host() { return GetParam()[1] == 'a'; }

    // `repeat` gets a number of times, first to warm up.
    static void expect_flat(const char *what, int full, bool is_speaker,
                            const std::function<void(int)> &repeat) {
        const bool is_quick = is_one_host() && !is_sanitized;
        const int times = getenv("DDP_TEST_FULL") ? full : full / (is_quick ? 5 : 20);
        repeat(times / 5);
        sleep_seconds(0.01);
        const Census before = take_census();
        const long memory_before = memory_in_use("VmRSS:");
        repeat(times);
        EXPECT_EQ(take_census(before), before);
        const long growth = memory_in_use("VmRSS:") - memory_before;
        if (!is_sanitized) EXPECT_LT(growth, 512 << 10);
        if (is_speaker) {
            std::cout << times << " " << what << ": resident memory changed by " << growth / 1024
                      << " KiB; " << before << '\n';
        }
    }
};
INSTANTIATE_LAYOUTS(Endurance, "aa", "ab");

TEST_P(Endurance, AMillionSmallOperations) {
    const auto body = [](OwnedComm &comm, int rank) {
        expect_flat("operations", 1000000, rank == 0, [&](int times) {
            for (int32_t i = 0; i < times; i += 4) {
                int32_t value = i + rank;
                ddp_work *work = nullptr;
                REQUIRE_OK(
                    ddp_allreduce(comm, &value, &value, 1, DDP_INT32, DDP_SUM, nullptr, nullptr));
                REQUIRE_OK(
                    ddp_allreduce(comm, &value, &value, 1, DDP_INT32, DDP_SUM, nullptr, &work));
                REQUIRE_OK(wait_and_release(work));
                int32_t got = -1;
                REQUIRE_OK(ddp_send(comm, &value, 1, DDP_INT32, 1 - rank, i, nullptr, &work));
                REQUIRE_OK(
                    ddp_recv(comm, &got, 1, DDP_INT32, 1 - rank, i, nullptr, nullptr, nullptr));
                REQUIRE_OK(wait_and_release(work));
                ASSERT_EQ(got, 4 * i + 2);
            }
        });
    };
    run(body, {{}, true, /*deadline_seconds=*/280});
}

TEST_P(Endurance, AThousandCyclesOfCreateAndDestroy) {
    const auto body = [](int rank) {
        simulate_hosts(is_one_host() ? 2 : 1);
        expect_flat("cycles", 1000, rank == 0, [](int times) {
            for (int i = 0; i < times; i++) {
                const OwnedComm comm = create();
                const Set set(comm, {10000});
                REQUIRE_OK(ddp_buckets_begin(set, 1, 1, 1));
                set.produce(0, 3);
                REQUIRE_OK(ddp_buckets_finish(set, nullptr));
                ASSERT_TRUE(set.holds(0, 3));
            }
        });
    };
    run_processes(2, body, {{}, true, /*deadline_seconds=*/280});
}

} // namespace
