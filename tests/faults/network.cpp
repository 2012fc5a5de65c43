#include "faults/network.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <fstream>

#include "core/layouts.h"

namespace fs = std::filesystem;

namespace {

bool shell(const std::string &script) {
    const std::string command = "PATH=$PATH:/usr/sbin:/sbin; set -e; " + script;
    return std::system(command.c_str()) == 0; // NOLINT(bugprone-command-processor)
}

void require(bool has_worked, const char *what) {
    if (!has_worked) throw std::runtime_error(std::string("cannot ") + what);
}

// Root needs no user namespace.
bool become_root_of_own_namespaces() {
    constexpr int kinds = CLONE_NEWNET | CLONE_NEWNS;
    const std::string user = std::to_string(geteuid());
    const std::string group = std::to_string(getegid());
    if (unshare(kinds) != 0) {
        if (unshare(kinds | CLONE_NEWUSER) != 0) return false;
        std::ofstream("/proc/self/setgroups") << "deny";
        std::ofstream("/proc/self/uid_map") << "0 " + user + " 1";
        std::ofstream("/proc/self/gid_map") << "0 " + group + " 1";
    }
    return mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0;
}

// In a child, as there is no way back from a namespace in which the rest is forbidden.
bool are_namespaces_allowed() {
    if (getenv("DDP_TEST_LOOPBACK")) return false;
    const Latch are_allowed;
    run_processes(1, [&](int) {
        if (become_root_of_own_namespaces() && mount("none", "/sys", "sysfs", 0, nullptr) == 0 &&
            shell("ip link add name br type bridge; ip link add type veth")) {
            are_allowed.count_down();
        }
        _exit(0);
    });
    return are_allowed.is_open();
}

int open_own_namespace() { return open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC); }

} // namespace

Network::Network()
    : folder_(fs::temp_directory_path() / ("ddp-faults-" + std::to_string(getpid()))) {
    fs::create_directory(folder_);
    if (!are_namespaces_allowed()) return;
    require(become_root_of_own_namespaces(), "make namespaces");
    require(mount("shm", "/dev/shm", "tmpfs", 0, nullptr) == 0, "mount /dev/shm");
    require(shell("ip link add name br up type bridge"), "make a bridge");
    const int own = open_own_namespace();
    for (int host = 0; host < host_count; host++) add_host(host, own);
    close(own);
}

void Network::add_host(int host, int own) {
    const std::string number = std::to_string(host + 1);
    require(unshare(CLONE_NEWNET) == 0, "make a host");
    hosts_.push_back(open_own_namespace());
    const std::string bridges = "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(own);
    require(shell("ip link set lo up; ip link add name eth0 up type veth peer name port" + number +
                  " netns " + bridges + "; ip address add 10.1.0." + number + "/24 dev eth0"),
            "connect a host");
    require(setns(own, CLONE_NEWNET) == 0 &&
                shell("ip link set dev port" + number + " up master br"),
            "connect a host");
    // The kernel may take a second to report a new link as running, which UCX requires.
    require(setns(hosts_.back(), CLONE_NEWNET) == 0 &&
                shell("until ip link show dev eth0 | grep -q 'state UP'; do sleep 0.01; done") &&
                setns(own, CLONE_NEWNET) == 0,
            "start a host");
}

Network::~Network() {
    for (const int host : hosts_) close(host);
    fs::remove_all(folder_);
}

void Network::enter(int rank, int host_ranks) const {
    fs::current_path(folder_);
    setenv("TMPDIR", folder_.c_str(), 1);
    if (!has_namespaces()) return simulate_hosts(host_ranks);
    // UCX lists the interfaces in /sys, which shows those of whoever mounted it.
    require(setns(hosts_.at(rank / host_ranks), CLONE_NEWNET) == 0 && unshare(CLONE_NEWNS) == 0 &&
                mount("none", "/sys", "sysfs", 0, nullptr) == 0,
            "enter a host");
    unsetenv("LOCAL_RANK");
    unsetenv("LOCAL_WORLD_SIZE");
    setenv("LIBDDP_ADDRESS", "10.1.0.1:29500", 1);
}

void Network::cut(int host) const {
    require(shell("ip link set dev port" + std::to_string(host + 1) + " nomaster"), "cut a link");
}

// A failed look-up of a neighbour would be remembered into the next job.
void Network::mend(int host) const {
    require(shell("ip link set dev port" + std::to_string(host + 1) + " master br"), "mend a link");
    const int own = open_own_namespace();
    for (const int each : hosts_) {
        require(setns(each, CLONE_NEWNET) == 0 && shell("ip neighbour flush all"), "mend a link");
    }
    require(setns(own, CLONE_NEWNET) == 0, "mend a link");
    close(own);
}

int Network::sweep_files() const {
    int count = 0;
    for (const auto &entry : fs::directory_iterator(folder_)) count += fs::remove_all(entry) > 0;
    // Without namespaces, other programs use /dev/shm too.
    if (!has_namespaces()) return count;
    for (const auto &entry : fs::directory_iterator("/dev/shm")) count += fs::remove_all(entry) > 0;
    return count;
}

void shut_down_connections() {
    const int callers_errno = errno;
    for (int fd = 3; fd < 200; fd++) {
        sockaddr_storage peer{};
        socklen_t bytes = sizeof peer;
        if (getpeername(fd, reinterpret_cast<sockaddr *>(&peer), &bytes) != 0) continue;
        if (peer.ss_family == AF_INET || peer.ss_family == AF_INET6) shutdown(fd, SHUT_RDWR);
    }
    errno = callers_errno;
}
