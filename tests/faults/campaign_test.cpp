// Seeded faults, one for each job. scripts/campaign runs a thousand.
#include <gtest/gtest.h>
#include <sys/prctl.h>

#include "faults/tally.h"
#include "support/census.h"

namespace {

uint64_t number_from(const char *variable, uint64_t otherwise) {
    const char *text = getenv(variable);
    return text ? std::stoull(text) : otherwise;
}

TEST(Campaign, NoFaultGivesAHangAWrongResultAWrongNameOrLeftovers) {
    const uint64_t first = number_from("DDP_TEST_FIRST_SEED", 1);
    const uint64_t count = number_from("DDP_TEST_FAULTS", is_sanitized ? 12 : 24);
    ASSERT_EQ(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
    const Network network;
    puts(network.has_namespaces() ? "Hosts are network namespaces." : "Hosts share loopback.");
    Tally tally;
    for (uint64_t seed = first; seed < first + count; seed++) {
        const Fault fault(seed, network.has_namespaces());
        const int failures = failures_so_far();
        const Outcome outcome = run_fault(fault, network);
        tally.add(fault, outcome, failures_so_far() > failures);
    }
    tally.print();
}

} // namespace
