/* Collectives through the harness's own exchange, which go wrong in the way that the variant names.
 */
#include <signal.h>
#include <string.h>

#include "../../bench/native/contender.h"
#include "../../bench/native/team.h"

enum { MOST_COUNT = 4096, FAULTY_BYTES = 4096, FAULTY_CALL = 2 };

static const char *fault;
static int calls;

static bool has(const char *name) { return strcmp(fault, name) == 0; }

void contender_open(const char *variant) {
    fault = variant;
    if (has("unstartable")) team_fail("no | licence");
}

const char *contender_prepare(collective_call *call) {
    if (call->is_bfloat16) return "it has no bfloat16";
    calls = 0;
    call_allocate_private(call);
    return NULL;
}

static void allreduce(const collective_call *call, bool is_faulty) {
    static float all[MOST_RANKS * MOST_COUNT], earlier[MOST_COUNT];
    float *out = (float *)call->out;
    size_t count = *call->out_counts;
    team_allgather(out, all, count * sizeof *out);
    for (size_t i = 0; i < count; i++) {
        out[i] = 0;
        for (int rank = 0; rank < team.ranks; rank++) out[i] += all[rank * count + i];
    }
    if (is_faulty && has("last-value")) out[count - 1] += 1;
    if (is_faulty && has("stale")) memcpy(out, earlier, count * sizeof *out);
    memcpy(earlier, out, count * sizeof *out);
}

static void alltoall(const collective_call *call, bool is_faulty) {
    static char all[sizeof(float) * MOST_RANKS * MOST_COUNT];
    size_t block = call->in_bytes / team.ranks;
    size_t own = is_faulty && has("other-block") ? 0 : team.rank;
    team_allgather(call->in, all, call->in_bytes);
    for (int from = 0; from < team.ranks; from++)
        memcpy(call->out + from * block, all + from * call->in_bytes + own * block, block);
}

void contender_run(const collective_call *call) {
    bool is_faulty =
        call->out_bytes == FAULTY_BYTES && ++calls == FAULTY_CALL && team.rank == team.ranks - 1;
    if (is_faulty && has("crash")) team_fail("out of luck");
    if (is_faulty && has("hang")) raise(SIGSTOP);
    (call->kind == ALLREDUCE ? allreduce : alltoall)(call, is_faulty);
}

void contender_release(collective_call *call) { call_free_private(call); }

void contender_close(void) {}
