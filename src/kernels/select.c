/* Chooses among the kernel sets that this CPU can run. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "base/status.h"
#include "kernels/cpu/set.h"
#include "kernels/reduce.h"

static pthread_once_t probed = PTHREAD_ONCE_INIT;
static const kernel_set *fastest;
static char available[64];

static bool runs_here(const kernel_set *set) { return !set->is_supported || set->is_supported(); }

static void probe_cpu(void) {
    for (const kernel_set *set = kernel_sets; set->name; set++) {
        if (!runs_here(set)) continue;
        size_t used = strlen(available);
        (void)snprintf(available + used, sizeof available - used, "%s%s", used ? " " : "",
                       set->name);
        fastest = set;
    }
}

const char *kernels_available(void) {
    pthread_once(&probed, probe_cpu);
    return available;
}

ddp_status kernels_select(const char *name, const kernel_set **kernels) {
    pthread_once(&probed, probe_cpu);
    if (strcmp(name, "auto") == 0) {
        *kernels = fastest;
        return DDP_OK;
    }
    for (const kernel_set *set = kernel_sets; set->name; set++) {
        if (strcmp(name, set->name) == 0 && runs_here(set)) {
            *kernels = set;
            return DDP_OK;
        }
    }
    return status_fail(DDP_ERROR_SETTING,
                       "LIBDDP_KERNELS is \"%.64s\", but this CPU has no kernels of that name. "
                       "Unset it, or use one of: auto %s.",
                       name, available);
}

const char *kernels_name(const kernel_set *kernels) { return kernels->name; }
