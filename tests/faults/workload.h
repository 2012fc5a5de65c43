// A seeded series of collectives, messages and bucket steps, each checked against the oracle.
#ifndef DDP_TESTS_FAULTS_WORKLOAD_H
#define DDP_TESTS_FAULTS_WORKLOAD_H

#include "core/harness.h"

class Workload {
  public:
    // Makes the operation's calls to the library, and nothing else.
    using Calls = std::function<ddp_status()>;

    struct WrongResult : std::runtime_error {
        using runtime_error::runtime_error;
    };

    // Collective.
    Workload(ddp_comm *comm, uint64_t seed);

    // Prepares an operation and has `make` make its calls. Throws if they succeed wrongly.
    ddp_status run(uint64_t number, const std::function<ddp_status(const Calls &)> &make);

  private:
    ddp_comm *comm_;
    uint64_t seed_;
    Set set_;
};

#endif
