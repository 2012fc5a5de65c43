// Calls job_join as the communicator does, and checks the outcome against facts of its own.
#ifndef DDP_TESTS_CONTROL_JOINING_H
#define DDP_TESTS_CONTROL_JOINING_H

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "support/processes.h"

extern "C" {
#include "control/join.h"
}

struct Outcome {
    ddp_status status = DDP_OK;
    std::string message;
    int rank = -1;
    int size = 0;
    std::vector<int> pids;
    std::vector<int> hosts;
    std::vector<int> tags; // read from each rank's memory or, on another host, its address
};

// Joins with a new memfd that holds this process's pid and `tag`. Fails the test if a descriptor
// leaks or is inheritable, if a member's memory is another's, or if the record lock is dropped.
Outcome try_join(const ddp_comm_options &options = {}, int tag = 0);

// Also expects success as this rank, and the same tag from all.
Outcome join_as(int rank, int size, const ddp_comm_options &options = {}, int tag = 0);
void expect_join(int rank, int size, const ddp_comm_options &options = {}, int tag = 0);

void expect_failure(const Outcome &outcome, ddp_status status,
                    std::initializer_list<std::string> parts);

ddp_comm_options as_rank(int rank, int size);
ddp_comm_options at(const char *address, int rank, int size);
ddp_comm_options in(const ddp_store *store, int rank, int size);

using Variables = std::map<std::string, std::string>;
void set_variables(const Variables &variables);

ProcessOptions without_launcher();

// A number that no test running at the same time has, for job names and for MASTER_PORT, which
// is never bound. Call it before the ranks are forked.
std::string unique_number();

// For a process that runs as root: from now on it is "nobody", with no privileges.
void become_another_user();

// The name of that process's listening Unix socket, without the leading zero byte.
std::string wait_for_listener(pid_t root);

// Such as "socket:[1234]".
std::set<std::string> open_files_of(pid_t pid);

// Whether rank 0 holds the memory of that many other ranks.
bool has_gathered(pid_t root, int count);
void wait_until_gathered(pid_t root, int count);

// Makes on_tick the "interrupted" callback, which runs only while the rank waits.
ddp_comm_options with_ticks(ddp_comm_options options, std::function<bool()> &on_tick);

// One value that all ranks can read and write. Make it before run_processes.
class SharedInt {
  public:
    SharedInt();
    ~SharedInt();
    SharedInt(const SharedInt &) = delete;
    SharedInt &operator=(const SharedInt &) = delete;
    void set(int value) const;
    int get() const;
    int wait() const; // until it is not 0

  private:
    int *value_;
};

// Reserves a loopback TCP port for as long as it lives, without listening on it.
class Port {
  public:
    explicit Port(bool ipv6 = false);
    ~Port();
    Port(const Port &) = delete;
    Port &operator=(const Port &) = delete;
    const char *address() const { return address_.c_str(); }
    int number() const { return number_; }
    int fd() const { return fd_; }
    int connect_when_listening() const; // IPv4 only

  private:
    int fd_;
    int number_;
    std::string address_;
};

// A key-value store in a temporary folder.
class FolderStore {
  public:
    FolderStore();
    ~FolderStore();
    FolderStore(const FolderStore &) = delete;
    FolderStore &operator=(const FolderStore &) = delete;
    const ddp_store *callbacks() const { return &callbacks_; }
    void set(std::string key, const std::string &value) const;
    bool get(std::string key, std::string &value) const;

  private:
    std::string folder_;
    ddp_store callbacks_{};
};

#endif
