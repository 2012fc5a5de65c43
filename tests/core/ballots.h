/* Papers end in a flexible array, which C++ lacks, so they are made in C. */
#ifndef DDP_TESTS_CORE_BALLOTS_H
#define DDP_TESTS_CORE_BALLOTS_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The sets have a bit for each of up to 8 ranks. */
typedef struct test_report {
    bool has_reported;
    int64_t progress;
    unsigned char lost;
    uint32_t accepted_in;
    unsigned char accepted;
} test_report;

typedef struct test_choice {
    unsigned members;
    int furthest;
} test_choice;

test_choice choose_from(const test_report *reports, int size);

#ifdef __cplusplus
}
#endif

#endif
