#ifndef DDP_BENCH_REQUIRE_H
#define DDP_BENCH_REQUIRE_H

#include <stdio.h>
#include <stdlib.h>

#include "ddp_abi.h"

static inline void require_ok(ddp_status status) {
    if (status == DDP_OK) return;
    fprintf(stderr, "%s\n", ddp_last_error());
    exit(1);
}

#endif
