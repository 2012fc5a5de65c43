#include "faults/tally.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>

void Tally::add(const Fault &fault, const Outcome &outcome, bool has_failed) {
    by_category_[fault.category()].push_back(outcome);
    failed_ += has_failed;
    printf("%s%s: %.0f ms%s\n", fault.describe().c_str(),
           outcome.struck_in_a_call ? ", in a call" : "", outcome.seconds_to_error * 1e3,
           has_failed ? ", FAILED" : "");
}

void Tally::print() const {
    Outcome all = {};
    int indirect = 0;
    puts("\n| fault | jobs | struck in a call | median ms to the last rank's error | longest |");
    puts("|---|---|---|---|---|");
    for (const auto &[category, outcomes] : by_category_) {
        std::vector<double> seconds;
        int in_a_call = 0;
        for (const Outcome &each : outcomes) {
            seconds.push_back(each.seconds_to_error);
            in_a_call += each.struck_in_a_call;
            all.results_checked += each.results_checked;
            indirect += each.is_named_indirectly;
            all.hangs += each.hangs;
            all.wrong_results += each.wrong_results;
            all.wrong_errors += each.wrong_errors;
            all.leftover_processes += each.leftover_processes;
            all.leftover_files += each.leftover_files;
        }
        std::sort(seconds.begin(), seconds.end());
        printf("| %s | %zu | %d | %.0f | %.0f |\n", category.c_str(), outcomes.size(), in_a_call,
               seconds[seconds.size() / 2] * 1e3, seconds.back() * 1e3);
    }
    printf("\n%d jobs failed the test: %d hangs, %d wrong of %" PRIu64 " results, %d wrong errors, "
           "%d leftover processes, %d leftover files.\n",
           failed_, all.hangs, all.wrong_results, all.results_checked, all.wrong_errors,
           all.leftover_processes, all.leftover_files);
    printf("%d timeouts named a rank that was itself waiting in a send or a receive.\n", indirect);
}
