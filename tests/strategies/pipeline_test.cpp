// Pipeline schedules on a simulated clock, and the splits against exhaustive search.
#include <ddp_abi.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

namespace pipelines {

using Actions = std::vector<ddp_action>;

Actions actions_of(ddp_schedule schedule, int stages, int stage, int micro_batches) {
    size_t count = 0;
    EXPECT_EQ(ddp_pipeline_schedule(schedule, stages, stage, micro_batches, nullptr, 0, &count), 0);
    Actions actions(count, {sizeof(ddp_action), 0, 0});
    EXPECT_EQ(ddp_pipeline_schedule(schedule, stages, stage, micro_batches, actions.data(), count,
                                    &count),
              DDP_OK);
    return actions;
}

std::vector<Actions> plan_of(ddp_schedule schedule, int stages, int micro_batches) {
    std::vector<Actions> plan;
    plan.reserve(static_cast<size_t>(stages));
    for (int stage = 0; stage < stages; stage++)
        plan.push_back(actions_of(schedule, stages, stage, micro_batches));
    return plan;
}

// A send always waits for its receive. Besides:
enum class Messages { independent, in_order, blocking };

struct Clock {
    Messages messages;
    int transfer = 0;
    int slow_stage = -1; // whose passes take three times as long
};

constexpr int forward_time = 10, backward_time = 20, never = -1;

class Simulation {
  public:
    Simulation(const std::vector<Actions> &plan, Clock rules) : clock(rules) {
        for (const Actions &actions : plan) stages.emplace_back(actions);
    }

    // When the last action ends, or `never` after a deadlock.
    int run() {
        const int count = static_cast<int>(stages.size());
        for (bool has_moved = true; has_moved;) {
            has_moved = false;
            for (int stage = 0; stage < count; stage++) has_moved |= advance(stage);
        }
        int end = 0;
        for (const Stage &stage : stages) {
            if (stage.finished < stage.count) return never;
            end = std::max({end, stage.pass_end, stage.message_end});
        }
        return end;
    }

  private:
    struct Stage {
        explicit Stage(const Actions &own)
            : actions(own.data()), count(static_cast<int>(own.size())) {
            for (auto &kind : ready) std::fill(std::begin(kind), std::end(kind), never);
            for (auto &kind : done) std::fill(std::begin(kind), std::end(kind), never);
        }
        const ddp_action *actions;
        int count, finished = 0, issued = 0;
        int pass_end = 0, message_end = 0;
        int posted[7][64] = {}, ready[7][64], done[7][64]; // by kind and micro-batch
    };

    static bool is_pass(const ddp_action &action) { return action.kind <= DDP_ACTION_BACKWARD; }

    bool advance(int index) {
        Stage &self = stages[static_cast<size_t>(index)];
        bool has_moved = false;
        for (int place = self.finished; place < self.issued; place++) {
            const ddp_action &action = self.actions[place];
            if (self.done[action.kind][action.micro_batch] == never) {
                if (clock.messages == Messages::independent || place == self.finished)
                    has_moved |= move_message(index, action);
            }
            if (place == self.finished && self.done[action.kind][action.micro_batch] != never) {
                self.finished++;
                has_moved = true;
            }
        }
        while (self.issued < self.count && issue(index, self.actions[self.issued])) {
            self.issued++;
            has_moved = true;
        }
        return has_moved;
    }

    bool issue(int index, const ddp_action &action) {
        Stage &self = stages[static_cast<size_t>(index)];
        int start = self.pass_end;
        if (clock.messages == Messages::blocking) {
            if (self.finished < self.issued) return false;
            start = std::max(start, self.message_end);
        }
        if (!is_pass(action)) {
            self.posted[action.kind][action.micro_batch] = start;
            return true;
        }
        const bool is_forward = action.kind == DDP_ACTION_FORWARD;
        if (is_forward ? index > 0 : static_cast<size_t>(index) + 1 < stages.size()) {
            const int input = is_forward ? DDP_ACTION_RECV_ACTIVATION : DDP_ACTION_RECV_GRADIENT;
            if (self.done[input][action.micro_batch] == never) return false;
            start = std::max(start, self.done[input][action.micro_batch]);
        }
        const int time = is_forward ? forward_time : backward_time;
        self.pass_end = start + time * (index == clock.slow_stage ? 3 : 1);
        self.done[action.kind][action.micro_batch] = self.pass_end;
        return true;
    }

    bool move_message(int index, const ddp_action &action) {
        Stage &self = stages[static_cast<size_t>(index)];
        const int kind = action.kind, batch = action.micro_batch;
        const bool is_new = self.ready[kind][batch] == never;
        if (is_new) {
            const int queue_end = clock.messages == Messages::independent ? 0 : self.message_end;
            self.ready[kind][batch] = std::max(self.posted[kind][batch], queue_end);
        }
        const bool is_send = kind == DDP_ACTION_SEND_ACTIVATION || kind == DDP_ACTION_SEND_GRADIENT;
        const bool is_next = kind == DDP_ACTION_SEND_ACTIVATION || kind == DDP_ACTION_RECV_GRADIENT;
        const int neighbour = is_next ? index + 1 : index - 1;
        const Stage &peer = stages.at(static_cast<size_t>(neighbour));
        const int theirs = peer.ready[is_send ? kind - 1 : kind + 1][batch];
        if (theirs == never) return is_new;
        self.done[kind][batch] = std::max(theirs, self.ready[kind][batch]) + clock.transfer;
        self.message_end = std::max(self.message_end, self.done[kind][batch]);
        return true;
    }

    Clock clock;
    std::vector<Stage> stages;
};

// Checks what each action needs of the earlier ones. Returns the most activations held at once.
int check_stage(const Actions &actions, bool is_first, bool is_last, int all, bool trains) {
    int taken[7] = {};
    int held = 0;
    bool is_right = true;
    for (const ddp_action &action : actions) {
        const int batch = action.micro_batch;
        is_right &= batch == taken[action.kind]++;
        const int forward = taken[DDP_ACTION_FORWARD], backward = taken[DDP_ACTION_BACKWARD];
        is_right &= backward <= forward && taken[DDP_ACTION_SEND_ACTIVATION] <= forward &&
                    taken[DDP_ACTION_SEND_GRADIENT] <= backward &&
                    taken[DDP_ACTION_RECV_ACTIVATION] <= forward + 2 &&
                    taken[DDP_ACTION_RECV_GRADIENT] <= backward + 2;
        held = std::max(held, forward - backward);
    }
    const int back = trains ? all : 0;
    const int expected[7] = {0,
                             all,
                             back,
                             is_first ? 0 : all,
                             is_last ? 0 : all,
                             is_last ? 0 : back,
                             is_first ? 0 : back};
    EXPECT_TRUE(is_right && std::equal(taken, taken + 7, expected));
    return held;
}

class Schedules : public testing::TestWithParam<ddp_schedule> {};
INSTANTIATE_TEST_SUITE_P(Pipeline, Schedules,
                         testing::Values(DDP_SCHEDULE_1F1B, DDP_SCHEDULE_GPIPE,
                                         DDP_SCHEDULE_FORWARD));

TEST_P(Schedules, NeverDeadlockAndHaveTheLeastBubbleAndTheStatedActivations) {
    const bool trains = GetParam() != DDP_SCHEDULE_FORWARD;
    for (int stages = 1; stages <= 16; stages++) {
        for (int all = 0; all <= 64; all++) {
            SCOPED_TRACE(testing::Message() << stages << " stages, " << all << " micro-batches");
            const auto plan = plan_of(GetParam(), stages, all);
            for (int stage = 0; stage < stages; stage++) {
                const int held = check_stage(plan[static_cast<size_t>(stage)], stage == 0,
                                             stage == stages - 1, all, trains);
                if (!trains) continue;
                ASSERT_EQ(held,
                          GetParam() == DDP_SCHEDULE_1F1B ? std::min(all, stages - stage) : all);
            }
            // The last stage cannot begin sooner, and what it sends back cannot arrive sooner.
            const int least =
                all ? (all + stages - 1) * (forward_time + trains * backward_time) : 0;
            ASSERT_EQ(Simulation(plan, {Messages::independent}).run(), least);
            ASSERT_EQ(Simulation(plan, {Messages::in_order}).run(), least);
            ASSERT_GE(Simulation(plan, {Messages::blocking}).run(), least);
        }
    }
}

TEST_P(Schedules, HideTheSlowestStagesActivationsBehindItsPasses) {
    const int transfer = 4;
    const auto per_micro_batch = [&](Messages messages) {
        const Clock clock{messages, transfer, 2};
        return (Simulation(plan_of(GetParam(), 4, 64), clock).run() -
                Simulation(plan_of(GetParam(), 4, 32), clock).run()) /
               32;
    };
    const int passes = 3 * (forward_time + (GetParam() != DDP_SCHEDULE_FORWARD) * backward_time);
    // In 1F1B's steady state a gradient's receive cannot start early.
    const int exposed = GetParam() == DDP_SCHEDULE_1F1B ? transfer : 0;
    EXPECT_EQ(per_micro_batch(Messages::independent), passes + exposed);
    EXPECT_LE(per_micro_batch(Messages::in_order), passes + 2 * exposed);
    EXPECT_GT(per_micro_batch(Messages::blocking), passes + 2 * exposed);
}

TEST(Pipeline, TheSimulationFindsADeadlock) {
    auto plan = plan_of(DDP_SCHEDULE_1F1B, 2, 4);
    const auto receive = std::find_if(plan[0].begin(), plan[0].end(), [](const ddp_action &action) {
        return action.kind == DDP_ACTION_RECV_GRADIENT;
    });
    std::iter_swap(receive, receive - 1); // ahead of the activation's send
    EXPECT_NE(Simulation(plan, {Messages::independent}).run(), never);
    EXPECT_EQ(Simulation(plan, {Messages::in_order}).run(), never);
}

TEST(Pipeline, FillsActionsOfAnyVersion) {
    struct Grown {
        ddp_action action;
        int64_t novelty;
    } grown[3] = {{{sizeof(Grown), 0, 0}, 0}};
    size_t count = 0;
    ASSERT_EQ(ddp_pipeline_schedule(DDP_SCHEDULE_GPIPE, 1, 0, 1, &grown->action, 3, &count), 0);
    EXPECT_EQ(count, 2U);
    EXPECT_EQ(grown[1].action.kind, DDP_ACTION_BACKWARD);
    EXPECT_EQ(grown[1].action.struct_size, sizeof(Grown));
    EXPECT_EQ(grown[2].action.struct_size, 0U);
}

TEST(Pipeline, SplitsABatchWithAnUnevenLastMicroBatch) {
    for (int32_t most = 1; most <= 20; most++) {
        for (size_t samples : {0UL, 1UL, 7UL, 9UL, 19UL, 20UL, 21UL, 1000UL, SIZE_MAX}) {
            std::vector<size_t> bounds(static_cast<size_t>(most) + 1, 99);
            int32_t count = -1;
            ASSERT_EQ(ddp_pipeline_split_batch(samples, most, bounds.data(), &count), DDP_OK);
            ASSERT_LE(count, most);
            const size_t parts = static_cast<size_t>(count);
            EXPECT_EQ(bounds[0], 0U);
            EXPECT_EQ(bounds[parts], samples);
            if (parts == 0) continue;
            const size_t size = bounds[1], last = samples - bounds[parts - 1];
            EXPECT_LT((size - 1) * static_cast<size_t>(most), samples); // no smaller size would do
            EXPECT_TRUE(last > 0 && last <= size);
            for (size_t i = 0; i < parts; i++) EXPECT_EQ(bounds[i], i * size);
        }
    }
}

using Bounds = std::vector<size_t>;

Bounds split(const std::vector<double> &costs, int stages) {
    Bounds bounds(static_cast<size_t>(stages) + 1);
    EXPECT_EQ(ddp_pipeline_split_layers(costs.data(), costs.size(), stages, bounds.data()), DDP_OK);
    return bounds;
}

// The dearest stage and the sum of squares.
std::pair<double, double> judge(const std::vector<double> &costs, const Bounds &bounds) {
    std::pair<double, double> found;
    for (size_t i = 0; i + 1 < bounds.size(); i++) {
        if (bounds[i] >= bounds[i + 1]) return {INFINITY, INFINITY};
        const double cost = std::accumulate(&costs[bounds[i]], costs.data() + bounds[i + 1], 0.0);
        found = {std::max(found.first, cost), found.second + cost * cost};
    }
    return found;
}

TEST(Pipeline, SplitsLayersAsWellAsExhaustiveSearch) {
    std::mt19937 random(1);
    for (int trial = 0; trial < 300; trial++) {
        std::vector<double> costs(1 + random() % 9);
        for (double &cost : costs) cost = random() % 3 ? static_cast<double>(random() % 40) : 0;
        std::vector<std::pair<double, double>> best(costs.size() + 1, {INFINITY, INFINITY});
        for (unsigned cuts = 0; cuts < 1U << (costs.size() - 1); cuts++) {
            Bounds bounds = {0};
            for (size_t i = 1; i <= costs.size(); i++)
                if (i == costs.size() || cuts >> (i - 1) & 1) bounds.push_back(i);
            best[bounds.size() - 1] = std::min(best[bounds.size() - 1], judge(costs, bounds));
        }
        for (size_t stages = 1; stages <= costs.size(); stages++) {
            const Bounds bounds = split(costs, static_cast<int>(stages));
            ASSERT_TRUE(bounds.front() == 0 && bounds.back() == costs.size());
            ASSERT_EQ(judge(costs, bounds), best[stages]) << testing::PrintToString(costs);
        }
    }
    EXPECT_EQ(split({5, 0, 0, 5, 0}, 2), (Bounds{0, 3, 5}));
    EXPECT_EQ(split({1e300, 1e300, 1e300, 3e300}, 2), (Bounds{0, 3, 4}));
    EXPECT_EQ(split(std::vector<double>(2000, 0.1), 4), (Bounds{0, 500, 1000, 1500, 2000}));
}

TEST(Pipeline, RefusesWhatCannotBe) {
    const auto refused = [](ddp_status status, const char *phrase) {
        EXPECT_EQ(status, DDP_ERROR_ARGUMENT) << phrase;
        EXPECT_PRED_FORMAT2(testing::IsSubstring, phrase, ddp_last_error());
    };
    ddp_action actions[2] = {};
    size_t count = 0, bounds[4] = {};
    int32_t parts = 0;
    refused(ddp_pipeline_schedule(0, 1, 0, 1, nullptr, 0, &count), "schedule is 0");
    refused(ddp_pipeline_schedule(1, 0, 0, 1, nullptr, 0, &count), "number of stages is 0");
    refused(ddp_pipeline_schedule(1, 2, 2, 1, nullptr, 0, &count), "from 0 to 1");
    refused(ddp_pipeline_schedule(1, 2, 0, -1, nullptr, 0, &count), "micro-batches is -1");
    refused(ddp_pipeline_schedule(1, 2, 0, 1, nullptr, 0, nullptr), "count is null");
    refused(ddp_pipeline_schedule(1, 2, 0, 1, actions, 2, &count), "room for 4 actions");
    refused(ddp_pipeline_schedule(1, 1, 0, 1, actions, 2, &count), "struct_size");
    refused(ddp_pipeline_schedule(1, 1, 0, 1, nullptr, 2, &count), "actions is null");
    refused(ddp_pipeline_split_batch(4, 0, bounds, &parts), "micro-batches is 0");
    refused(ddp_pipeline_split_batch(4, 1, nullptr, &parts), "bounds is null");
    for (double cost : {-1.0, double{NAN}, double{INFINITY}}) {
        const double costs[] = {1, cost};
        refused(ddp_pipeline_split_layers(costs, 2, 2, bounds), "layer 1 costs");
        refused(ddp_pipeline_split_layers(costs, 2, 3, bounds), "3 stages but only 2 layers");
    }
    refused(ddp_pipeline_split_layers(nullptr, 2, 2, bounds), "costs is null");
}

} // namespace pipelines
