/* Puts the results of the tests into words, on standard output. */
#ifndef DDP_CLI_FINDINGS_H
#define DDP_CLI_FINDINGS_H

#include "doctor/pairs.h"

/* Starts zeroed but for the first two fields. */
typedef struct findings {
    const pair *pairs; /* for the hosts' names */
    int hosts;
    int problems;
    float fastest, slowest;
    int slowest_pair[2];
} findings;

void findings_add_host(findings *self, int host, int ranks);
void findings_add_path(findings *self, int one, int other, const path_result *result);
void findings_close(const findings *self);

#endif
