// The figures of a campaign.
#ifndef DDP_TESTS_FAULTS_TALLY_H
#define DDP_TESTS_FAULTS_TALLY_H

#include <map>

#include "faults/fault.h"

class Tally {
  public:
    // Also prints a line for it.
    void add(const Fault &fault, const Outcome &outcome, bool has_failed);
    void print() const;

  private:
    std::map<std::string, std::vector<Outcome>> by_category_;
    int failed_ = 0;
};

#endif
