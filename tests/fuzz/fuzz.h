/* What the fuzzers share. */
#ifndef DDP_TESTS_FUZZ_H
#define DDP_TESTS_FUZZ_H

#include "control/exchange.h"

/* The job that fuzz_root and fuzz_member are part of. */
enum { FUZZ_JOB = 7, FUZZ_LOCATION = 9, FUZZ_SIZE = 3 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(#condition, __FILE__, __LINE__))
_Noreturn void fuzz_fail(const char *condition, const char *file, int line);

void require_printable(const char *text);

/* A failure must come with a message that is safe to show. */
void require_fit_to_show(ddp_status status);

/* From malloc. */
char *fuzz_text(const uint8_t *data, size_t size);

/* Calls `body` with each line of the input as a variable, and no others. */
void fuzz_with_variables(const uint8_t *data, size_t size, void (*body)(void));

/* Runs one side of a join over scripted_network.h, and checks the members if it succeeds. */
void fuzz_join(int rank, ddp_status (*side)(const exchange *));

#endif
