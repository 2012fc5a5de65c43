#include "control/joining.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <numeric>
#include <sstream>

extern "C" {
#include "base/status.h"
}

namespace fs = std::filesystem;

namespace {

long count_descriptors() {
    return std::distance(fs::directory_iterator("/proc/self/fd"), fs::directory_iterator());
}

// A lock of the open file conflicts with this process's own record lock, and so reveals it.
bool holds_record_lock(int fd) {
    struct flock probe{};
    probe.l_type = F_WRLCK;
    return fcntl(fd, F_OFD_GETLK, &probe) == 0 && probe.l_type != F_UNLCK;
}

using Content = std::array<int, 2>;

int read_tag(const job_member &member) {
    Content content{};
    if (member.memory_fd >= 0) {
        EXPECT_EQ(pread(member.memory_fd, content.data(), sizeof content, 0),
                  ssize_t{sizeof content});
        EXPECT_EQ(fcntl(member.memory_fd, F_GETFD), FD_CLOEXEC);
    } else if (member.address_bytes == sizeof content) {
        std::memcpy(content.data(), member.address, sizeof content);
    }
    EXPECT_EQ(content[0], member.pid);
    return content[1];
}

ddp_status give_content_as_address(void *content, const network_choice *, const void **address,
                                   size_t *bytes) {
    *address = content;
    *bytes = sizeof(Content);
    return DDP_OK;
}

} // namespace

Outcome try_join(const ddp_comm_options &options, int tag) {
    settings config{};
    EXPECT_EQ(settings_read(&config), DDP_OK);
    const long descriptors = count_descriptors();
    const int memory = memfd_create("test", MFD_CLOEXEC);
    Content content{getpid(), tag};
    EXPECT_EQ(write(memory, content.data(), sizeof content), ssize_t{sizeof content});
    struct flock lock{};
    lock.l_type = F_WRLCK;
    EXPECT_EQ(fcntl(memory, F_SETLK, &lock), 0);

    job joined{};
    Outcome outcome;
    const network_opener opener{give_content_as_address, &content, false};
    outcome.status = job_join(&options, &config, memory, &opener, &joined);
    EXPECT_TRUE(holds_record_lock(memory));
    if (outcome.status != DDP_OK) {
        outcome.message = status_message();
    } else {
        outcome.rank = joined.rank;
        outcome.size = joined.size;
        std::array<char, 256> host{};
        gethostname(host.data(), host.size());
        for (int rank = 0; rank < joined.size; rank++) {
            const job_member &member = joined.members[rank];
            EXPECT_STREQ(member.host, host.data());
            const bool is_near = member.host_id == joined.members[joined.rank].host_id;
            EXPECT_EQ(member.memory_fd >= 0, is_near && rank != joined.rank);
            outcome.hosts.push_back(member.host_id);
            EXPECT_EQ(member.pid == getpid(), rank == joined.rank);
            outcome.pids.push_back(member.pid);
            outcome.tags.push_back(rank == joined.rank ? tag : read_tag(member));
            if (member.memory_fd >= 0) close(member.memory_fd);
        }
        job_free(&joined);
    }
    close(memory);
    EXPECT_EQ(count_descriptors(), descriptors);
    return outcome;
}

Outcome join_as(int rank, int size, const ddp_comm_options &options, int tag) {
    Outcome outcome = try_join(options, tag * 10000 + rank);
    EXPECT_EQ(outcome.status, DDP_OK) << outcome.message;
    if (outcome.status != DDP_OK) return outcome;
    EXPECT_EQ(outcome.rank, rank);
    std::vector<int> tags(size);
    std::iota(tags.begin(), tags.end(), tag * 10000);
    EXPECT_EQ(outcome.tags, tags);
    return outcome;
}

void expect_join(int rank, int size, const ddp_comm_options &options, int tag) {
    join_as(rank, size, options, tag);
}

void expect_failure(const Outcome &outcome, ddp_status status,
                    std::initializer_list<std::string> parts) {
    EXPECT_STREQ(status_name(outcome.status), status_name(status)) << outcome.message;
    for (const std::string &part : parts) EXPECT_PRED2(contains, outcome.message, part);
}

ddp_comm_options as_rank(int rank, int size) {
    ddp_comm_options options{};
    options.set = DDP_COMM_SET_RANK;
    options.rank = rank;
    options.size = size;
    return options;
}

ddp_comm_options at(const char *address, int rank, int size) {
    ddp_comm_options options = as_rank(rank, size);
    options.address = address;
    return options;
}

ddp_comm_options in(const ddp_store *store, int rank, int size) {
    ddp_comm_options options = as_rank(rank, size);
    options.store = store;
    return options;
}

void set_variables(const Variables &variables) {
    for (const auto &[name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
}

ProcessOptions without_launcher() {
    ProcessOptions options;
    options.launcher = false;
    return options;
}

std::string unique_number() {
    static const Port reserved;
    return std::to_string(reserved.number());
}

void become_another_user() {
    ASSERT_EQ(setuid(65534), 0);
    prctl(PR_SET_DUMPABLE, 1); // or its own /proc entries would be closed to it
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

std::string wait_for_listener(pid_t root) {
    while (true) {
        const std::set<std::string> owned = open_files_of(root);
        std::ifstream table("/proc/net/unix");
        for (std::string line; std::getline(table, line);) {
            std::istringstream words(line);
            const std::vector<std::string> row{std::istream_iterator<std::string>(words), {}};
            const bool listens = row.size() == 8 && row[3] == "00010000";
            if (listens && owned.count("socket:[" + row[6] + "]")) return row[7].substr(1);
        }
        sleep_seconds(0.002);
    }
}

std::set<std::string> open_files_of(pid_t pid) {
    std::set<std::string> files;
    std::error_code closed_meanwhile;
    for (const auto &entry : fs::directory_iterator("/proc/" + std::to_string(pid) + "/fd")) {
        files.insert(fs::read_symlink(entry, closed_meanwhile));
    }
    return files;
}

ddp_comm_options with_ticks(ddp_comm_options options, std::function<bool()> &on_tick) {
    options.interrupted_user = &on_tick;
    options.interrupted = [](void *user) -> int32_t {
        return (*static_cast<std::function<bool()> *>(user))();
    };
    return options;
}

bool has_gathered(pid_t root, int count) {
    int memories = 0;
    for (int fd = 0; fd < 256; fd++) {
        std::string target(32, '\0');
        const std::string path = "/proc/" + std::to_string(root) + "/fd/" + std::to_string(fd);
        memories += readlink(path.c_str(), target.data(), target.size()) > 0 &&
                    contains(target, "memfd:test");
    }
    return memories > count;
}

void wait_until_gathered(pid_t root, int count) {
    while (!has_gathered(root, count)) sleep_seconds(0.002);
}

SharedInt::SharedInt()
    : value_(static_cast<int *>(
          mmap(nullptr, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {}

SharedInt::~SharedInt() { munmap(value_, sizeof(int)); }

void SharedInt::set(int value) const { __atomic_store_n(value_, value, __ATOMIC_SEQ_CST); }

int SharedInt::get() const { return __atomic_load_n(value_, __ATOMIC_SEQ_CST); }

int SharedInt::wait() const {
    while (get() == 0) sleep_seconds(0.001);
    return get();
}

Port::Port(bool ipv6) : fd_(socket(ipv6 ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const int on = 1; // lets rank 0 bind the port too
    setsockopt(fd_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    sockaddr_in four{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    sockaddr_in6 six{AF_INET6, 0, 0, in6addr_loopback, 0};
    auto *at = ipv6 ? reinterpret_cast<sockaddr *>(&six) : reinterpret_cast<sockaddr *>(&four);
    socklen_t length = ipv6 ? sizeof six : sizeof four;
    const bool bound = bind(fd_, at, length) == 0 && getsockname(fd_, at, &length) == 0;
    number_ = bound ? ntohs(ipv6 ? six.sin6_port : four.sin_port) : 0;
    address_ = (ipv6 ? "[::1]:" : "127.0.0.1:") + std::to_string(number_);
}

Port::~Port() { close(fd_); }

int Port::connect_when_listening() const {
    const sockaddr_in to{AF_INET, htons(number_), {htonl(INADDR_LOOPBACK)}, {}};
    while (true) {
        const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (connect(fd, reinterpret_cast<const sockaddr *>(&to), sizeof to) == 0) return fd;
        close(fd);
        sleep_seconds(0.002);
    }
}

FolderStore::FolderStore() : folder_(fs::temp_directory_path() / "libddp-store-XXXXXX") {
    EXPECT_NE(mkdtemp(folder_.data()), nullptr);
    callbacks_.struct_size = sizeof callbacks_;
    callbacks_.user = this;
    callbacks_.set = [](void *user, const char *key, const void *value, size_t bytes) {
        static_cast<FolderStore *>(user)->set(key, {static_cast<const char *>(value), bytes});
        return ddp_status{DDP_OK};
    };
    callbacks_.get = [](void *user, const char *key, void *value, size_t capacity, size_t *bytes) {
        std::string found;
        if (!static_cast<FolderStore *>(user)->get(key, found)) return ddp_status{DDP_PENDING};
        found.copy(static_cast<char *>(value), capacity);
        *bytes = found.size();
        return ddp_status{DDP_OK};
    };
}

FolderStore::~FolderStore() { fs::remove_all(folder_); }

void FolderStore::set(std::string key, const std::string &value) const {
    std::replace(key.begin(), key.end(), '/', '.');
    const std::string draft = folder_ + "/draft" + std::to_string(getpid());
    std::ofstream(draft, std::ios::binary) << value;
    fs::rename(draft, folder_ + "/" + key);
}

bool FolderStore::get(std::string key, std::string &value) const {
    std::replace(key.begin(), key.end(), '/', '.');
    std::ifstream file(folder_ + "/" + key, std::ios::binary);
    value.assign(std::istreambuf_iterator<char>(file), {});
    return file.is_open();
}
