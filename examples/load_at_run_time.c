/* Uses libddp without linking to it, as a framework does for which it is optional.
 *
 *     ddp run -n 2 ./load_at_run_time
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "ddp_abi.h"

static void *library;

static void *find(const char *name) {
    void *function = dlsym(library, name);
    if (function) return function;
    fprintf(stderr, "The library has no %s.\n", name);
    exit(1);
}

/* The header gives each function's type. */
#define DDP(name) ((__typeof__(name) *)find(#name))

static void check(ddp_status status) {
    if (status == DDP_OK) return;
    fprintf(stderr, "%s\n", DDP(ddp_last_error)());
    exit(1);
}

int main(void) {
    library = dlopen("libddp.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        fprintf(stderr, "%s\n", dlerror());
        return 1;
    }

    int32_t version = DDP(ddp_version)();
    int major = version / 1000000, minor = version / 1000 % 1000;
    if (major != DDP_VERSION_MAJOR || minor < DDP_VERSION_MINOR) {
        fprintf(stderr, "Found libddp %d.%d, but need %d.%d or a later %d.x.\n", major, minor,
                DDP_VERSION_MAJOR, DDP_VERSION_MINOR, DDP_VERSION_MAJOR);
        return 1;
    }
    ddp_info info = {.struct_size = sizeof info};
    check(DDP(ddp_get_info)(&info));
    if (!(info.capabilities & DDP_CAPABILITY_SHARED_MEMORY)) {
        fprintf(stderr, "This libddp cannot use shared memory.\n");
        return 1;
    }

    ddp_comm *comm = NULL;
    check(DDP(ddp_comm_create)(NULL, &comm));
    int32_t sum = DDP(ddp_comm_rank)(comm) + 1;
    check(DDP(ddp_allreduce)(comm, &sum, &sum, 1, DDP_INT32, DDP_SUM, NULL, NULL));
    printf("libddp %s: sum %d\n", info.version, sum);
    check(DDP(ddp_comm_destroy)(comm));
    return 0;
}
