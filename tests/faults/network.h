// The hosts of a campaign: network namespaces on a bridge, or loopback where those are not allowed.
#ifndef DDP_TESTS_FAULTS_NETWORK_H
#define DDP_TESTS_FAULTS_NETWORK_H

#include <filesystem>
#include <vector>

class Network {
  public:
    static constexpr int host_count = 3;

    // Moves this process, which must have one thread, into namespaces that end with it.
    Network();
    ~Network();
    Network(const Network &) = delete;
    Network &operator=(const Network &) = delete;

    bool has_namespaces() const { return !hosts_.empty(); }

    // For a rank, before ddp_comm_create. A host has that many consecutive ranks.
    void enter(int rank, int host_ranks) const;

    // Packets vanish in both directions, while the interface stays up. Needs namespaces.
    void cut(int host) const;
    void mend(int host) const;

    // Removes and counts what ranks have left in their working and temporary folder and in
    // /dev/shm.
    int sweep_files() const;

  private:
    void add_host(int host, int own);

    std::vector<int> hosts_; // descriptors of their namespaces
    std::filesystem::path folder_;
};

// Shuts down every TCP connection of this process. A signal handler may call it.
void shut_down_connections();

#endif
