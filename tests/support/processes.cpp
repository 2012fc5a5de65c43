#include "support/processes.h"

#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

// Writes each failure at once, so that it survives a later crash or kill.
class ReportToParent : public testing::ScopedFakeTestPartResultReporter {
  public:
    explicit ReportToParent(int fd)
        : ScopedFakeTestPartResultReporter(INTERCEPT_ALL_THREADS, nullptr), fd_(fd) {}

    void ReportTestPartResult(const testing::TestPartResult &result) override {
        if (!result.failed()) return;
        dprintf(fd_, "%s:%d: %s\n", result.file_name() ? result.file_name() : "",
                result.line_number(), result.message());
    }

  private:
    int fd_;
};

void remove_launcher_variables() {
    static const char *const prefixes[] = {"LIBDDP_", "RANK=",  "WORLD_SIZE=",  "LOCAL_",
                                           "MASTER_", "SLURM_", "OMPI_",        "PMI",
                                           "MPI_",    "GROUP_", "TORCHELASTIC_"};
    std::vector<std::string> names;
    for (char **entry = environ; *entry; entry++) {
        const std::string text = *entry;
        for (const char *prefix : prefixes) {
            if (text.rfind(prefix, 0) == 0) names.push_back(text.substr(0, text.find('=')));
        }
    }
    for (const std::string &name : names) unsetenv(name.c_str());
}

void set_launcher_variables(int rank, int size, const std::string &job) {
    for (const char *name : {"RANK", "LOCAL_RANK"}) setenv(name, std::to_string(rank).c_str(), 1);
    for (const char *name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE"}) {
        setenv(name, std::to_string(size).c_str(), 1);
    }
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    setenv("MASTER_PORT", "29500", 1);
    setenv("LIBDDP_JOB", job.c_str(), 1);
}

[[noreturn]] void run_rank(int rank, int report_fd, const std::function<void(int)> &body) {
    {
        const ReportToParent reporter(report_fd);
        try {
            body(rank);
        } catch (const std::exception &error) {
            ADD_FAILURE() << "exception: " << error.what();
        }
    }
    std::exit(0); // not _exit: LeakSanitizer runs at exit
}

std::string read_report(int fd) {
    std::string report(8192, '\0');
    const ssize_t length = pread(fd, report.data(), report.size(), 0);
    report.resize(length > 0 ? length : 0);
    return report;
}

// Returns the wait status, or -1 after killing a process that outlived the deadline.
int reap(pid_t pid, Clock::time_point deadline) {
    int status = 0;
    while (waitpid(pid, &status, WNOHANG) == 0) {
        if (Clock::now() > deadline) {
            kill(pid, SIGKILL);
            waitpid(pid, &status, 0);
            return -1;
        }
        sleep_seconds(0.002);
    }
    return status;
}

std::string describe_end(int status, bool expect_kill) {
    if (status == -1) return "did not end before the deadline\n";
    if (WIFSIGNALED(status)) {
        if (expect_kill && WTERMSIG(status) == SIGKILL) return "";
        return "ended by signal " + std::to_string(WTERMSIG(status)) + "\n";
    }
    if (expect_kill) return "was expected to be killed, but exited\n";
    if (WEXITSTATUS(status) == 0) return "";
    return "exited with status " + std::to_string(WEXITSTATUS(status)) + "\n";
}

} // namespace

bool all_threads_are_stopped(pid_t pid) {
    const std::string tasks = "/proc/" + std::to_string(pid) + "/task";
    for (const auto &task : std::filesystem::directory_iterator(tasks)) {
        std::string line;
        std::getline(std::ifstream(task.path() / "stat"), line);
        if (!contains(line, ") T ")) return false;
    }
    return true;
}

void run_processes(int size, const std::function<void(int)> &body, const ProcessOptions &options) {
    const Clock::time_point start = Clock::now();
    const std::string job =
        "test-" + std::to_string(getpid()) + "-" + std::to_string(start.time_since_epoch().count());
    std::vector<pid_t> pids;
    std::vector<int> reports;
    fflush(nullptr);
    for (int rank = 0; rank < size; rank++) {
        reports.push_back(memfd_create("report", MFD_CLOEXEC));
        ASSERT_GE(reports.back(), 0);
        pids.push_back(fork());
        ASSERT_GE(pids.back(), 0);
        if (pids.back() != 0) continue;
        setsid();
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        remove_launcher_variables();
        if (options.launcher) set_launcher_variables(rank, size, job);
        setenv("LIBDDP_TIMEOUT", "60", 1);
        if (const char *name = getenv("DDP_TEST_TRANSPORT")) setenv("LIBDDP_TRANSPORT", name, 1);
        run_rank(rank, reports.back(), body);
    }

    const auto allowed = std::chrono::duration<double>(options.deadline_seconds);
    const auto deadline = start + std::chrono::duration_cast<Clock::duration>(allowed);
    for (int rank = 0; rank < size; rank++) {
        const std::string end =
            describe_end(reap(pids[rank], deadline), options.killed.count(rank));
        const std::string problems = read_report(reports[rank]) + end;
        close(reports[rank]);
        if (!problems.empty())
            ADD_FAILURE() << "rank " << rank << " of " << size << ": " << problems;
    }
}

Latch::Latch(int count)
    : remaining_(static_cast<int *>(
          mmap(nullptr, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {
    *remaining_ = count;
}

Latch::~Latch() { munmap(remaining_, sizeof(int)); }

void Latch::count_down() const { __atomic_sub_fetch(remaining_, 1, __ATOMIC_SEQ_CST); }

bool Latch::is_open() const { return __atomic_load_n(remaining_, __ATOMIC_SEQ_CST) <= 0; }

void Latch::wait() const {
    while (!is_open()) sleep_seconds(0.001);
}

void stop_while(const std::function<void()> &meanwhile) {
    const pid_t stopped = getpid();
    const pid_t helper = fork();
    if (helper == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        kill(stopped, SIGSTOP);
        while (!all_threads_are_stopped(stopped)) sleep_seconds(0.001);
        meanwhile();
        kill(stopped, SIGCONT);
        _exit(0);
    }
    waitpid(helper, nullptr, 0);
}

void sleep_seconds(double seconds) {
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

bool contains(const std::string &text, const std::string &part) {
    return text.find(part) != std::string::npos;
}
