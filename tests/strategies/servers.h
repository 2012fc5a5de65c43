// Dedicated servers for a test, each in a process of its own.
#ifndef DDP_TESTS_STRATEGIES_SERVERS_H
#define DDP_TESTS_STRATEGIES_SERVERS_H

#include "strategies/model.h"

// Make it before run_processes. SIGTERM stops a server in good order.
class Servers {
  public:
    // Alternately on a TCP port of loopback and with a name.
    explicit Servers(int count, const char *token = nullptr);
    ~Servers();
    Servers(const Servers &) = delete;
    Servers &operator=(const Servers &) = delete;

    ddp_buckets_options options(ddp_strategy strategy, int32_t staleness = 0,
                                size_t bucket_bytes = 1024) const;

    // For any process. Waits until the server's load has been read anew.
    ddp_server_load load(int server) const;

    // For any process. SIGSTOP alone takes effect only once the server's process gets a core.
    void suspend(int server) const;

    std::vector<pid_t> pids;
    std::vector<std::string> addresses;
    std::string list;

  private:
    struct Report;
    [[noreturn]] static void serve(const char *address, const char *token, Report &report);
    Report *reports_;
};

ddp_buckets_options parameter_server(int32_t staleness = 0, int64_t shared_servers = 0);

#endif
