#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "contender.h"
#include "deepspeed_shim.h"
#include "team.h"

void contender_open(const char *variant) {
    (void)variant;
    pid_t own = getpid(), all[MOST_RANKS];
    team_allgather(&own, all, sizeof own);
    char job[32], name[128];
    snprintf(job, sizeof job, "bench%d", all[ROOT]);
    deepspeed_open(team.ranks, team.rank, job);
    team_meet(); /* it does not wait until the others have filled their memory */
    snprintf(name, sizeof name, "deepspeed_allreduce_buffer_%u_%s_0_%d", getuid(), job, team.rank);
    shm_unlink(name);
}

const char *contender_prepare(collective_call *call) {
    if (call->kind != ALLREDUCE) return "it has no such collective";
    if (call->out_bytes > INT_MAX) return "its sizes are 32-bit numbers";
#if defined(__x86_64__)
    if (call->is_bfloat16 && !__builtin_cpu_supports("avx512bw"))
        return "its bfloat16 needs AVX-512";
#endif
    call_allocate_private(call);
    deepspeed_choose(call->out, *call->out_counts, call->is_bfloat16);
    return NULL;
}

void contender_run(const collective_call *call) {
    (void)call;
    deepspeed_allreduce();
}

void contender_release(collective_call *call) { call_free_private(call); }

void contender_close(void) {}
