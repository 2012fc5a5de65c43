// One job, into which one seeded fault strikes.
#ifndef DDP_TESTS_FAULTS_FAULT_H
#define DDP_TESTS_FAULTS_FAULT_H

#include <cstdint>
#include <string>

#include "faults/network.h"

enum FaultKind {
    KILL,
    PAUSE, // stopped and resumed within the timeout: the job must go on
    STALL, // stopped until the others have timed out
    RESET, // the victim's connections are shut down
    CUT,   // the victim's host is taken off the network
};

struct Fault {
    Fault(uint64_t its_seed, bool can_cut);

    int host_of(int rank) const { return rank / host_ranks; }
    std::string category() const;
    std::string describe() const;

    uint64_t seed;
    FaultKind kind;
    int size, host_ranks, victim;
    uint64_t operation;   // the one that the victim starts
    double delay_seconds; // before the fault strikes
    double pause_seconds;
};

struct Outcome {
    bool struck_in_a_call;
    bool is_named_indirectly; // the error names a rank, and the message in which that one waits
    uint64_t results_checked;
    int hangs, wrong_results, wrong_errors, leftover_processes, leftover_files;
    double seconds_to_error; // on the last rank; 0 if none was due
};

// Also fails the running test for all that went wrong.
Outcome run_fault(const Fault &fault, const Network &network);

#endif
