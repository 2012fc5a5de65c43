// What containers commonly forbid or keep small.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cerrno>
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

TEST(Container, NeitherAccessToOtherProcessesNorDevShmIsNeeded) {
    run_processes(2, [](int) {
        // These three need the permission to trace. LeakSanitizer needs ptrace itself.
        for (const uint32_t call : {SYS_process_vm_readv, SYS_process_vm_writev, SYS_pidfd_getfd}) {
            forbid(call);
        }
        const Comm comm;
        for (const bool shared : {true, false}) {
            constexpr size_t count = 1 << 20;
            Buffer buffer(comm, 4 * count, shared);
            auto *values = buffer.data<float>();
            std::fill_n(values, count, 1);
            REQUIRE_OK(sum(comm, values, count));
            EXPECT_EQ(std::count(values, values + count, 2), static_cast<long>(count));
            std::ifstream maps("/proc/self/maps");
            const std::string mapped(std::istreambuf_iterator<char>(maps), {});
            EXPECT_PRED2(contains, mapped, "/memfd:libddp");
            EXPECT_FALSE(contains(mapped, "/dev/shm"));
        }
    });
}

} // namespace
