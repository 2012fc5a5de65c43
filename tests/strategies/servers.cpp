#include "strategies/servers.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>

struct Servers::Report {
    std::atomic<int> asked, answered;
    char address[300];
    ddp_server_load load;
};

void Servers::serve(const char *address, const char *token, Report &report) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGUSR1);
    sigprocmask(SIG_BLOCK, &signals, nullptr);
    auto options = sized<ddp_server_options>();
    options.address = address;
    options.token = token;
    ddp_server *server = nullptr;
    ddp_server_create(&options, &server);
    snprintf(report.address, sizeof report.address, "%s", ddp_server_address(server));
    for (int number = SIGUSR1; number != SIGTERM; number = sigwaitinfo(&signals, nullptr)) {
        const int asked = report.asked;
        report.load = sized<ddp_server_load>();
        ddp_server_get_load(server, &report.load);
        report.answered = asked;
    }
    std::exit(ddp_server_destroy(server)); // not _exit: LeakSanitizer runs at exit
}

Servers::Servers(int count, const char *token)
    : reports_(
          static_cast<Report *>(mmap(nullptr, (count + 1) * sizeof(Report), PROT_READ | PROT_WRITE,
                                     MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {
    fflush(nullptr);
    for (int i = 0; i < count; i++) {
        reports_[i].asked = 1;
        pids.push_back(fork());
        if (pids.back() == 0) serve(i % 2 ? nullptr : "127.0.0.1:0", token, reports_[i]);
        while (reports_[i].answered == 0) sleep_seconds(0.001);
        addresses.emplace_back(reports_[i].address);
        list += (i ? "," : "") + addresses.back();
    }
}

Servers::~Servers() {
    for (pid_t pid : pids) {
        int status = 0;
        kill(pid, SIGTERM);
        kill(pid, SIGCONT);
        waitpid(pid, &status, 0);
        EXPECT_TRUE(status == 0 || status == SIGKILL) << "a server ended with status " << status;
    }
    munmap(reports_, (pids.size() + 1) * sizeof(Report));
}

ddp_buckets_options Servers::options(ddp_strategy strategy, int32_t staleness,
                                     size_t bucket_bytes) const {
    ddp_buckets_options made = with_strategy(strategy, bucket_bytes);
    made.staleness = staleness;
    made.servers = list.c_str();
    return made;
}

ddp_server_load Servers::load(int server) const {
    const int asked = ++reports_[server].asked;
    kill(pids[server], SIGUSR1);
    while (reports_[server].answered < asked) sleep_seconds(0.001);
    return reports_[server].load;
}

void Servers::suspend(int server) const {
    kill(pids[server], SIGSTOP);
    while (!all_threads_are_stopped(pids[server])) sleep_seconds(0.001);
}

ddp_buckets_options parameter_server(int32_t staleness, int64_t shared_servers) {
    ddp_buckets_options made = with_strategy(DDP_STRATEGY_PARAMETER_SERVER);
    made.staleness = staleness;
    made.shared_servers = shared_servers;
    return made;
}
