// A rank that leaves while a connection between hosts opens is reported, and never awaited.
#include <unistd.h>

#include "link/end.h"

namespace {

enum Leaving { EXITS, DESTROYS, CUTS };

// The ranks take turns, each one round of progress, and one leaves in place of its last turn.
// Returns whether that was before the connection had opened.
bool leave_while_opening(rig_kind kind, int turns, int leaver, Leaving how, bool do_both_call) {
    const std::vector<Latch> have_had(turns + 1);
    const Latch have_joined(2), has_opened, has_ended;
    run_processes(2, [&](int rank) {
        End end(kind);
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

class Opening : public testing::TestWithParam<std::tuple<rig_kind, Leaving>> {};

std::string name_of_way(const testing::TestParamInfo<Opening::ParamType> &way) {
    const char *const names[] = {"exits_", "destroys_", "cuts_"};
    return names[std::get<1>(way.param)] + name_of_kind({std::get<0>(way.param), 0});
}

INSTANTIATE_TEST_SUITE_P(Ways, Opening,
                         testing::Combine(testing::Values(RIG_TCP, RIG_UCX),
                                          testing::Values(EXITS, DESTROYS, CUTS)),
                         name_of_way);

TEST_P(Opening, ARankMayLeaveAtAnyStep) {
    const auto [kind, how] = GetParam();
    for (const bool do_both_call : {false, true}) {
        bool is_early = true;
        for (int turns = 1; is_early && !HasFailure(); turns++) {
            SCOPED_TRACE(testing::Message() << turns << " turns, both call: " << do_both_call);
            ASSERT_LT(turns, 100);
            for (const int leaver : {0, 1}) {
                is_early = leave_while_opening(kind, turns, leaver, how, do_both_call);
            }
        }
    }
}

} // namespace
