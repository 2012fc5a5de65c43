// A host that ends, or unloads the library, without tidying up.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "core/trial.h"
#include "faults/own_create.h"
#include "support/census.h"

namespace {

class Ending : public LayoutTest {};
INSTANTIATE_LAYOUTS(Ending, "aaa", "abc");

// Our threads and UCX's still run while the exit handlers and UCX's destructors do.
TEST_P(Ending, ExitInMidOperationIsCleanAndTheOthersAreTold) {
    for (int round = 0; round < 4; round++) {
        const int leaver = round % size();
        run([&](OwnedComm &comm, int rank) {
            const auto work_until_failure = [&] {
                std::vector<float> values(round % 2 ? 10 : 500000);
                ddp_status status = DDP_OK;
                while (status == DDP_OK) status = sum(comm, values.data(), values.size());
                return status;
            };
            if (rank != leaver) {
                EXPECT_TRUE(
                    fails_with(work_until_failure(), DDP_ERROR_PEER_LOST, {rank_name(leaver)}));
                return;
            }
            std::vector<float> values(round % 2 ? 10 : 500000);
            if (round < 2) std::thread(work_until_failure).detach();
            for (int i = 0; round >= 2 && i < 200; i++) {
                ddp_work *work = nullptr;
                REQUIRE_OK(sum(comm, values.data(), values.size(), &work));
                ddp_work_release(work);
            }
            sleep_seconds(0.003 * (1 + round));
            exit(0);
        });
    }
}

TEST_P(Ending, DestroyFromAnExitHandlerWorks) {
    run_processes(size(), [](int) {
        static ddp_comm *comm;
        // Set first, so it runs after any that the library or UCX sets.
        atexit([] {
            if (barrier(comm) != DDP_OK || ddp_comm_destroy(comm) != DDP_OK) _exit(1);
        });
        simulate_layout(GetParam());
        REQUIRE_OK(ddp_comm_create(nullptr, &comm));
    });
}

#define FUNCTION_OF(library, name) reinterpret_cast<decltype(&(name))>(dlsym((library), #name))

// A copy, because this program's own link to the library would keep it loaded.
TEST_P(Ending, AfterDlcloseWorkGoesOnAndForkAndExitAreSafe) {
    const auto copy =
        std::filesystem::temp_directory_path() / ("libddp-" + std::to_string(getpid()));
    std::filesystem::copy_file(path_of_loaded("libddp.so.1"), copy);
    const Latch have_unloaded(size() - 1), have_finished(size());
    run_processes(size(), [&](int rank) {
        simulate_layout(GetParam());
        void *library = dlopen(copy.c_str(), RTLD_NOW | RTLD_LOCAL);
        ASSERT_TRUE(library) << dlerror();
        static ddp_comm *comm;
        static ddp_work *work;
        static int32_t value = 1;
        ASSERT_EQ(FUNCTION_OF(library, ddp_comm_create)(nullptr, &comm), DDP_OK);
        if (rank == 0) have_unloaded.wait();
        FUNCTION_OF(library, ddp_allreduce)(comm, &value, &value, 1, DDP_INT32, DDP_SUM, nullptr,
                                            &work);
        const auto count_down = [](void *latch, ddp_status status) {
            EXPECT_EQ(status, DDP_OK);
            EXPECT_EQ(value, size());
            static_cast<const Latch *>(latch)->count_down();
        };
        FUNCTION_OF(library, ddp_work_on_complete)(work, count_down,
                                                   const_cast<Latch *>(&have_finished));
        ASSERT_EQ(dlclose(library), 0);
        if (rank != 0) have_unloaded.count_down();
        have_finished.wait();
        const pid_t child = fork();
        if (child == 0) _exit(0);
        int status = -1;
        waitpid(child, &status, 0);
        EXPECT_EQ(status, 0);
    });
    std::filesystem::remove(copy);
}

} // namespace
