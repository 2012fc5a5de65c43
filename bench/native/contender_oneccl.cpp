// Intel's oneCCL. Set-ups are chosen through the environment, and an exception ends the rank.
#include <optional>
#include <string>
#include <vector>

#include <oneapi/ccl.hpp>

extern "C" {
#include "contender.h"
#include "team.h"
}

static ccl::shared_ptr_class<ccl::kvs> store;
static std::optional<ccl::communicator> comm;
static std::vector<size_t> sent, got;

void contender_open(const char *) {
    ccl::init();
    ccl::kvs::address_type own{}, all[MOST_RANKS];
    if (team.rank == ROOT) {
        store = ccl::create_main_kvs();
        own = store->get_address();
    }
    team_allgather(&own, all, sizeof own);
    if (team.rank != ROOT) store = ccl::create_kvs(all[ROOT]);
    comm.emplace(ccl::create_communicator(team.ranks, team.rank, store));
}

const char *contender_prepare(collective_call *call) {
    for (collective kind : {GATHER, SCATTER, REDUCE_SCATTERV, GATHERV, SCATTERV}) {
        if (call->kind == kind) return "it has no such collective";
    }
    sent.assign(call->in_counts, call->in_counts + team.ranks);
    got.assign(call->out_counts, call->out_counts + team.ranks);
    call_allocate_private(call);
    return nullptr;
}

static ccl::event start(const collective_call *call) {
    auto type = call->is_bfloat16 ? ccl::datatype::bfloat16 : ccl::datatype::float32;
    auto sum = ccl::reduction::sum;
    const void *in = call->in;
    void *out = call->out;
    switch (call->kind) {
    case BARRIER:
        return ccl::barrier(*comm);
    case ALLREDUCE:
        return ccl::allreduce(in, out, sent[0], type, sum, *comm);
    case BROADCAST:
        return ccl::broadcast(out, got[0], type, ROOT, *comm);
    case REDUCE:
        return ccl::reduce(in, out, sent[0], type, sum, ROOT, *comm);
    case ALLGATHER:
        return ccl::allgather(in, out, sent[0], type, *comm);
    case REDUCE_SCATTER:
        return ccl::reduce_scatter(in, out, got[0], type, sum, *comm);
    case ALLTOALL:
        return ccl::alltoall(in, out, sent[0], type, *comm);
    case ALLGATHERV:
        return ccl::allgatherv(in, sent[0], out, got, type, *comm);
    default:
        return ccl::alltoallv(in, sent, out, got, type, *comm);
    }
}

void contender_run(const collective_call *call) { start(call).wait(); }

void contender_release(collective_call *call) { call_free_private(call); }

void contender_close(void) {
    comm.reset();
    store.reset();
}
