// Every allocation, system call and call to UCX in ddp_comm_create fails once, in turn.
#include <unistd.h>

#include <atomic>

#include "faults/own_create.h"
#include "support/census.h"

extern "C" {
#include "faults/failing_calls.h"
}

namespace {

struct Job {
    const char *name;
    int size;
    const char *host_ranks, *transport = "auto";
};

class Create : public testing::TestWithParam<Job> {};
INSTANTIATE_TEST_SUITE_P(Jobs, Create,
                         testing::Values(Job{"Alone", 1, "1"}, Job{"OneHost", 2, "2"},
                                         Job{"TwoHosts", 2, "1", "tcp"},
                                         Job{"TwoHostsOverUcx", 2, "1", "ucx"}),
                         [](const auto &job) { return job.param.name; });

// A create that succeeds gives a communicator that works, or that fails with a reason.
void create_and_use(const ddp_comm_options &options, call_paths *failing) {
    ddp_comm *comm = nullptr;
    failing_calls_arm(failing);
    ddp_status status = ddp_comm_create(&options, &comm);
    failing_calls_disarm();
    EXPECT_EQ(status == DDP_OK, comm != nullptr);
    float value = 1;
    if (comm) status = sum(comm, &value, 1);
    if (status == DDP_OK) EXPECT_EQ(value, ddp_comm_size(comm));
    if (status != DDP_OK) EXPECT_STRNE(ddp_last_error(), "");
    EXPECT_NE(status, DDP_ERROR_TIMEOUT) << ddp_last_error();
    ddp_comm_destroy(comm);
}

void fail_each_call(const Job &job, int victim) {
    const Shared<call_paths> paths;
    const Shared<std::atomic<bool>> has_victim_ended;
    const auto body = [&](int rank) {
        setenv("LIBDDP_HOST_RANKS", job.host_ranks, 1);
        setenv("LIBDDP_TRANSPORT", job.transport, 1);
        setenv("LIBDDP_INTERFACE", "lo", 1);
        setenv("LIBDDP_LOG", "off", 1);
        const ddp_comm_options options = options_ended_by(*has_victim_ended);
        if (rank != victim) {
            create_and_use(options, nullptr);
            _exit(0);
        }
        const Census before = take_census();
        create_and_use(options, &*paths);
        *has_victim_ended = true;
        EXPECT_EQ(take_census(before), before);
        EXPECT_EQ(failing_calls_count_leaks(), 0);
        _exit(0); // LeakSanitizer would take longer than all the rest
    };
    std::string calls;
    for (int known = 0; known == paths->count; known++) {
        SCOPED_TRACE(testing::Message() << "call " << known << " of rank " << victim);
        ASSERT_LT(known, MOST_CALL_PATHS);
        *has_victim_ended = false;
        run_processes(job.size, body, {{}, true, /*deadline_seconds=*/30});
        if (paths->count > known) calls += " " + std::to_string(known) + ":" + paths->last;
    }
    std::cout << "On rank " << victim << ", " << paths->count << " calls have failed:" << calls
              << '\n';
    EXPECT_GT(paths->count, 20);
}

// Most of the time is spent waiting, so all ranks have their turn as the victim at once.
TEST_P(Create, SurvivesTheFailureOfEachCallAndLeaksNothing) {
    run_processes(GetParam().size, [](int victim) { fail_each_call(GetParam(), victim); },
                  {{}, true, /*deadline_seconds=*/280});
}

} // namespace
