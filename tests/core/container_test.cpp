// What containers commonly forbid or keep small.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cerrno>
#include <csignal>
#include <fstream>

#include "core/harness.h"

namespace {

void forbid(uint32_t system_call) {
    sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, system_call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const sock_fprog program = {std::size(steps), steps};
    ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

void reduce_without_dev_shm(size_t count) {
    const Comm comm;
    for (const bool shared : {true, false}) {
        Buffer buffer(comm, 4 * count, shared);
        auto *values = buffer.data<float>();
        std::fill_n(values, count, 1);
        REQUIRE_OK(sum(comm, values, count));
        EXPECT_EQ(std::count(values, values + count, ddp_comm_size(comm)),
                  static_cast<long>(count));
        std::ifstream maps("/proc/self/maps");
        const std::string mapped(std::istreambuf_iterator<char>(maps), {});
        EXPECT_PRED2(contains, mapped, "/memfd:libddp");
        EXPECT_FALSE(contains(mapped, "/dev/shm"));
    }
}

// Ranks 0 and 1 share memory, and reach rank 2 over loopback.
void run_on_two_hosts(const std::function<void(int)> &body, const ProcessOptions &options = {}) {
    const auto run_rank = [&](int rank) {
        setenv("LIBDDP_HOST_RANKS", "2", 1);
        setenv("LIBDDP_INTERFACE", "lo", 1);
        body(rank);
    };
    run_processes(3, run_rank, options);
}

TEST(Container, NeitherAccessToOtherProcessesNorPidfdIsNeeded) {
    for (const int victim : {1, 2}) {
        const Latch have_reduced(3);
        const auto body = [&](int rank) {
            // The first three need the permission to trace. LeakSanitizer needs ptrace itself.
            for (const uint32_t call : {SYS_process_vm_readv, SYS_process_vm_writev,
                                        SYS_pidfd_getfd, SYS_pidfd_open, SYS_pidfd_send_signal}) {
                forbid(call);
            }
            reduce_without_dev_shm(1 << 20);
            const Comm comm;
            have_reduced.count_down();
            have_reduced.wait();
            if (rank == victim) raise(SIGKILL);
            EXPECT_TRUE(
                fails_with(barrier(comm), DDP_ERROR_PEER_LOST, {"rank " + std::to_string(victim)}));
        };
        run_on_two_hosts(body, {/*killed=*/{victim}});
    }
}

// Where it may not be mounted, the mappings still show that it is not used.
TEST(Container, BuffersMayBeLargerThanADevShmOf64MB) {
    run_processes(1, [](int) {
        if (unshare(CLONE_NEWNS) == 0 &&
            mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0) {
            ASSERT_EQ(mount("shm", "/dev/shm", "tmpfs", 0, "size=64m"), 0);
        }
        run_on_two_hosts([](int) { reduce_without_dev_shm(17 << 20); });
    });
}

} // namespace
