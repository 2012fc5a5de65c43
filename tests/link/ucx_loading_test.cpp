// Finding and loading UCX, and what that does to the process, through the public ABI.
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "core/trial.h"
#include "support/captured_log.h"
#include "support/census.h"

namespace fs = std::filesystem;

namespace {
bool hides_installed_ucx;
}

// The library looks for UCX with this.
extern "C" int access(const char *name, int type) noexcept {
    const bool is_hidden =
        hides_installed_ucx && contains(name, "/libucp.so") && !contains(name, "/../");
    return faccessat(AT_FDCWD, is_hidden ? "" : name, type, 0);
}

namespace {

void run_on_two_hosts(const std::function<void(int rank)> &body) {
    run_processes(2, [&](int rank) {
        simulate_hosts(1);
        setenv("LIBDDP_TRANSPORT", "ucx", 1);
        body(rank);
    });
}

void use_the_network() { Trial(create(), {ALLREDUCE, 300000}).run(); }

testing::AssertionResult create_fails(ddp_status expected, const std::vector<std::string> &parts) {
    ddp_comm *comm = nullptr;
    return fails_with(ddp_comm_create(nullptr, &comm), expected, parts);
}

bool has_ucx() {
    auto info = sized<ddp_info>();
    REQUIRE_OK(ddp_get_info(&info));
    return info.capabilities & DDP_CAPABILITY_UCX;
}

std::string read_file(const fs::path &path) {
    std::ifstream file(path);
    return {std::istreambuf_iterator<char>(file), {}};
}

// A folder like Python's site-packages, with a copy of libddp and a link to the tests' UCX.
class Packages {
  public:
    Packages() {
        fs::create_directories(root_ / "libddp/lib");
        fs::create_directories(root_ / "libucx");
        fs::copy_file(path_of_loaded("libddp.so.1"), libddp());
        run_on_two_hosts([&](int rank) {
            create();
            if (rank == 0) {
                fs::create_symlink(path_of_loaded("libucp.so.0").parent_path(),
                                   ucx().parent_path());
            }
        });
    }
    ~Packages() { fs::remove_all(root_); }
    Packages(const Packages &) = delete;
    Packages &operator=(const Packages &) = delete;
    fs::path libddp() const { return root_ / "libddp/lib/libddp.so.1"; }
    fs::path ucx() const { return root_ / "libucx/lib/libucp.so.0"; }

  private:
    fs::path root_ = fs::temp_directory_path() / ("ddp-packages-" + std::to_string(getpid()));
};

std::string output_of(const std::function<void()> &action) {
    const int file = memfd_create("output", 0);
    dup2(file, STDOUT_FILENO);
    action();
    fflush(stdout);
    return read_file("/proc/self/fd/" + std::to_string(file));
}

TEST(UcxFinding, OnlyAJobThatUsesItLoadsIt) {
    run_processes(3, [](int) {
        simulate_hosts(2);
        unsetenv("LIBDDP_TRANSPORT");
        EXPECT_TRUE(has_ucx());
        run_every_kind(create(), 1000, 1);
        EXPECT_FALSE(contains(read_file("/proc/self/maps"), "/libuc"));
    });
}

TEST(UcxFinding, WithoutItAJobThatAsksForItSaysWhatToInstall) {
    run_processes(2, [](int) {
        hides_installed_ucx = true;
        EXPECT_FALSE(has_ucx());
        run_every_kind(create(), 1000, 1);
        simulate_hosts(1);
        setenv("LIBDDP_TRANSPORT", "ucx", 1);
        EXPECT_TRUE(create_fails(DDP_ERROR_UNSUPPORTED, {"no UCX", "libucx0", "pip install"}));
    });
}

TEST(UcxFinding, ASettingThatNamesNoUcxIsRefusedAndCanBeCorrected) {
    run_on_two_hosts([](int) {
        const std::string another_library = path_of_loaded("libddp.so.1");
        for (const char *wrong : {"/nowhere/libucp.so.0", "libnothing.so", "/proc/self/status",
                                  another_library.c_str()}) {
            setenv("LIBDDP_UCX_LIBRARY", wrong, 1);
            EXPECT_TRUE(create_fails(DDP_ERROR_SETTING, {"LIBDDP_UCX_LIBRARY", wrong, "install"}));
        }
        unsetenv("LIBDDP_UCX_LIBRARY");
        use_the_network();
    });
}

TEST(UcxFinding, TheSettingChoosesTheCopy) {
    const Packages packages;
    run_on_two_hosts([&](int) {
        setenv("LIBDDP_UCX_LIBRARY", packages.ucx().c_str(), 1);
        use_the_network();
        EXPECT_EQ(path_of_loaded("libucp.so.0"), packages.ucx());
    });
}

TEST(UcxFinding, ACopyThatTheProcessHoldsIsUsed) {
    run_on_two_hosts([](int) {
        setenv("UCX_MEM_EVENTS", "n", 1); // its hooks crash ThreadSanitizer
        ASSERT_TRUE(dlopen("libucp.so.0", RTLD_LAZY));
        hides_installed_ucx = true;
        use_the_network();
    });
}

TEST(UcxFinding, AWheelBesideOursServesWhereTheSystemHasNone) {
    const Packages packages;
    run_on_two_hosts([&](int) {
        hides_installed_ucx = true;
        void *copy = dlopen(packages.libddp().c_str(), RTLD_NOW);
        ASSERT_TRUE(copy) << dlerror();
        ddp_comm *comm = nullptr;
        ASSERT_EQ(reinterpret_cast<decltype(&ddp_comm_create)>(dlsym(copy, "ddp_comm_create"))(
                      nullptr, &comm),
                  DDP_OK);
        EXPECT_EQ(path_of_loaded("libucp.so.0").lexically_normal(), packages.ucx());
        reinterpret_cast<decltype(&ddp_comm_destroy)>(dlsym(copy, "ddp_comm_destroy"))(comm);
    });
}

volatile sig_atomic_t last_signal;
void note_signal(int number) { last_signal = number; }

TEST(UcxLoading, LeavesTheHostsSignalHandlersAndStack) {
    for (const bool has_handlers : {true, false}) {
        run_on_two_hosts([&](int) {
            static char room[1 << 16];
            const stack_t own = {room, 0, sizeof room};
            const int taken_by_ucx[] = {SIGHUP, SIGSEGV, SIGBUS, SIGILL, SIGFPE};
            for (const int number : taken_by_ucx)
                signal(number, has_handlers ? note_signal : SIG_DFL);
            if (has_handlers) ASSERT_EQ(sigaltstack(&own, nullptr), 0);
            const auto snapshot = [] {
                stack_t stack;
                sigaltstack(nullptr, &stack);
                std::vector<void *> state = {stack.ss_flags & SS_DISABLE ? nullptr : stack.ss_sp};
                for (int number = 1; number < 32; number++) {
                    struct sigaction action{};
                    sigaction(number, nullptr, &action);
                    state.push_back(reinterpret_cast<void *>(action.sa_handler));
                }
                return state;
            };
            const std::vector<void *> before = snapshot();
            use_the_network();
            EXPECT_EQ(snapshot(), before);
            for (const int number : taken_by_ucx) {
                if (has_handlers) EXPECT_TRUE(raise(number) == 0 && last_signal == number);
            }
        });
    }
}

TEST(UcxLoading, NoThreadOfItsOrOursTakesTheHostsSignals) {
    run_on_two_hosts([](int) {
        const OwnedComm comm = create();
        expect_usable(comm);
        sigset_t awaited;
        sigemptyset(&awaited);
        sigaddset(&awaited, SIGTERM);
        pthread_sigmask(SIG_BLOCK, &awaited, nullptr);
        kill(getpid(), SIGTERM);
        sleep_seconds(0.05);
        EXPECT_EQ(sigwaitinfo(&awaited, nullptr), SIGTERM);
    });
}

TEST(UcxLoading, LeavesLibcsCodeAndTheEnvironmentAlone) {
    run_on_two_hosts([](int) {
        const auto snapshot = [] {
            std::vector<std::string> state;
            void *libc = dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD);
            for (const char *name : {"mmap", "munmap", "mremap", "madvise", "brk"}) {
                state.emplace_back(static_cast<const char *>(dlsym(libc, name)), 16);
            }
            for (char **entry = environ; *entry; entry++) state.emplace_back(*entry);
            return state;
        };
        const std::vector<std::string> before = snapshot();
        use_the_network();
        EXPECT_EQ(snapshot(), before);
    });
}

TEST(UcxLogging, AnOrdinaryJobIsSilent) {
    run_on_two_hosts([](int) {
        CapturedLog log;
        EXPECT_EQ(output_of(use_the_network), "");
        EXPECT_EQ(log.text(), "");
    });
}

TEST(UcxLogging, GoesThroughOursUnlessTheUserHasSetUcxsOwn) {
    for (const bool is_users : {false, true}) {
        run_on_two_hosts([&](int) {
            setenv("UCX_NET_DEVICES", "lo,absent0", 1);
            if (is_users) setenv("UCX_LOG_LEVEL", "warn", 1);
            CapturedLog log;
            const std::string output = output_of(use_the_network);
            EXPECT_PRED2(contains, is_users ? output : log.text(), "absent0");
            EXPECT_EQ(is_users ? log.text() : output, "");
        });
    }
}

TEST(UcxSettings, TheUsersDevicesAndTransportsWinEvenIfTheyCannotWork) {
    for (const char *name : {"UCX_NET_DEVICES", "UCX_TLS"}) {
        run_on_two_hosts([&](int) {
            setenv(name, "absent0", 1);
            ddp_comm *comm = nullptr;
            ddp_status status = ddp_comm_create(nullptr, &comm);
            if (status == DDP_OK) status = barrier(comm);
            EXPECT_NE(status, DDP_OK);
            EXPECT_PRED2(contains, ddp_last_error(), "UCX");
            ddp_comm_destroy(comm);
        });
    }
}

TEST(UcxSettings, TheUsersPortsWinOverOurs) {
    run_on_two_hosts([](int) {
        setenv("LIBDDP_PORTS", "21000-21999", 1);
        setenv("UCX_TCP_PORT_RANGE", "22000-22999", 1);
        const OwnedComm comm = create();
        int listeners = 0;
        for (int fd = 0; fd < 100; fd++) {
            sockaddr_in bound{};
            int listens = 0;
            socklen_t bytes[] = {sizeof listens, sizeof bound};
            getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &bytes[0]);
            getsockname(fd, reinterpret_cast<sockaddr *>(&bound), &bytes[1]);
            listeners +=
                listens && bound.sin_family == AF_INET && ntohs(bound.sin_port) / 1000 == 22;
        }
        EXPECT_EQ(listeners, 1);
        expect_usable(comm);
    });
}

TEST(UcxSettings, TheUsersSignalStaysWithUcx) {
    run_on_two_hosts([](int) {
        setenv("UCX_DEBUG_SIGNO", "SIGUSR2", 1);
        use_the_network();
        EXPECT_NE(signal(SIGUSR2, SIG_DFL), SIG_DFL);
    });
}

TEST(UcxSettings, ResultsAreRightWithTheUsersOwnTuning) {
    const std::pair<const char *, const char *> choices[] = {
        {"UCX_TCP_RX_SEG_SIZE", "16K"}, {"UCX_ZCOPY_THRESH", "inf"}, {"UCX_RNDV_THRESH", "0"},
        {"UCX_TCP_CONN_NB", "n"},       {"UCX_PROTO_ENABLE", "n"},   {"UCX_TLS", "all"}};
    for (const auto &choice : choices) {
        SCOPED_TRACE(choice.first);
        run_on_two_hosts([&](int) {
            setenv(choice.first, choice.second, 1);
            const OwnedComm comm = create();
            run_every_kind(comm, 600000, 1);
            REQUIRE_OK(barrier(comm));
        });
    }
}

TEST(UcxSettings, SegmentsThatDifferBetweenRanksAreRefused) {
    run_on_two_hosts([](int rank) {
        if (rank == 1) setenv("UCX_TCP_RX_SEG_SIZE", "16K", 1);
        EXPECT_TRUE(create_fails(DDP_ERROR_MISMATCH, {"UCX_TCP_RX_SEG_SIZE", "16384"}));
    });
}

} // namespace
