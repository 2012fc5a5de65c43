/* UCC through its own API. Requests are persistent, so their set-up and scratch are not timed. */
#include <sched.h>
#include <ucc/api/ucc.h>

#include "contender.h"
#include "team.h"

static ucc_lib_h library;
static ucc_context_h context;
static ucc_team_h members;
static ucc_coll_req_h request;

static void require(ucc_status_t status) {
    if (status != UCC_OK) team_fail(ucc_status_string(status));
}

static ucc_status_t exchange(void *own, void *all, size_t bytes, void *info, void **pending) {
    (void)info;
    team_allgather(own, all, bytes);
    *pending = &team;
    return UCC_OK;
}

static ucc_status_t exchange_is_done(void *pending) {
    (void)pending;
    return UCC_OK;
}

static void progress(void) {
    ucc_context_progress(context);
    if (team.is_crowded) sched_yield();
}

void contender_open(const char *variant) {
    (void)variant;
    ucc_oob_coll_t oob = {.allgather = exchange,
                          .req_test = exchange_is_done,
                          .req_free = exchange_is_done,
                          .n_oob_eps = team.ranks,
                          .oob_ep = team.rank};
    ucc_lib_config_h library_config;
    ucc_lib_params_t threads = {.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE,
                                .thread_mode = UCC_THREAD_SINGLE};
    require(ucc_lib_config_read(NULL, NULL, &library_config));
    require(ucc_init(&threads, library_config, &library));
    ucc_lib_config_release(library_config);

    ucc_context_config_h config;
    ucc_context_params_t everyone = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = oob};
    require(ucc_context_config_read(library, NULL, &config));
    require(ucc_context_create(library, &everyone, config, &context));
    ucc_context_config_release(config);

    ucc_team_params_t places = {.mask = UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_EP |
                                        UCC_TEAM_PARAM_FIELD_EP_RANGE,
                                .oob = oob,
                                .ep = team.rank,
                                .ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG};
    require(ucc_team_create_post(&context, 1, &places, &members));
    ucc_status_t status;
    while ((status = ucc_team_create_test(members)) == UCC_INPROGRESS) progress();
    require(status);
}

typedef struct {
    uint64_t counts[MOST_RANKS], offsets[MOST_RANKS];
} block_table;

static ucc_datatype_t type_of(const collective_call *call) {
    return call->is_bfloat16 ? UCC_DT_BFLOAT16 : UCC_DT_FLOAT32;
}

static ucc_coll_buffer_info_t whole(const collective_call *call, void *data, size_t count) {
    return (ucc_coll_buffer_info_t){data, count, type_of(call), UCC_MEMORY_TYPE_HOST};
}

static ucc_coll_buffer_info_v_t blocks(const collective_call *call, void *data,
                                       const size_t *counts, block_table *table) {
    for (int rank = 0; rank < team.ranks; rank++) {
        table->counts[rank] = counts[rank];
        table->offsets[rank] = rank ? table->offsets[rank - 1] + counts[rank - 1] : 0;
    }
    return (ucc_coll_buffer_info_v_t){data, table->counts, table->offsets, type_of(call),
                                      UCC_MEMORY_TYPE_HOST};
}

static ucc_coll_args_t arguments_of(const collective_call *call) {
    static const ucc_coll_type_t types[] = {
        [BARRIER] = UCC_COLL_TYPE_BARRIER,
        [ALLREDUCE] = UCC_COLL_TYPE_ALLREDUCE,
        [BROADCAST] = UCC_COLL_TYPE_BCAST,
        [REDUCE] = UCC_COLL_TYPE_REDUCE,
        [ALLGATHER] = UCC_COLL_TYPE_ALLGATHER,
        [REDUCE_SCATTER] = UCC_COLL_TYPE_REDUCE_SCATTER,
        [GATHER] = UCC_COLL_TYPE_GATHER,
        [SCATTER] = UCC_COLL_TYPE_SCATTERV, /* it has no other on a CPU */
        [ALLTOALL] = UCC_COLL_TYPE_ALLTOALL,
        [ALLGATHERV] = UCC_COLL_TYPE_ALLGATHERV,
        [REDUCE_SCATTERV] = UCC_COLL_TYPE_REDUCE_SCATTERV,
        [GATHERV] = UCC_COLL_TYPE_GATHERV,
        [SCATTERV] = UCC_COLL_TYPE_SCATTERV,
        [ALLTOALLV] = UCC_COLL_TYPE_ALLTOALLV,
    };
    static block_table sent, got;
    collective kind = call->kind;
    bool in_place = kind == ALLREDUCE || (kind == REDUCE && team.rank == ROOT);
    size_t in_count = kind <= REDUCE ? *call->in_counts : call->in_bytes / call->width;
    ucc_coll_args_t arguments = {
        .mask = UCC_COLL_ARGS_FIELD_FLAGS,
        .flags = UCC_COLL_ARGS_FLAG_PERSISTENT | UCC_COLL_ARGS_FLAG_COUNT_64BIT |
                 UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT | UCC_COLL_ARGS_FLAG_CONTIG_SRC_BUFFER |
                 UCC_COLL_ARGS_FLAG_CONTIG_DST_BUFFER |
                 (in_place ? UCC_COLL_ARGS_FLAG_IN_PLACE : 0),
        .coll_type = types[kind],
        .op = UCC_OP_SUM,
        .root = ROOT,
        .src.info = whole(call, call->in, in_count),
        .dst.info = whole(call, call->out, call->out_bytes / call->width)};
    if (kind == SCATTER || kind == SCATTERV || kind == ALLTOALLV)
        arguments.src.info_v = blocks(call, call->in, call->in_counts, &sent);
    if (kind == ALLGATHERV || kind == GATHERV || kind == ALLTOALLV)
        arguments.dst.info_v = blocks(call, call->out, call->out_counts, &got);
    if (kind == REDUCE_SCATTERV)
        arguments.dst.info_v = blocks(call, call->out, call->in_counts, &got);
    return arguments;
}

const char *contender_prepare(collective_call *call) {
    call_allocate_private(call);
    ucc_coll_args_t arguments = arguments_of(call);
    require(ucc_collective_init(&arguments, &request, members));
    return NULL;
}

void contender_run(const collective_call *call) {
    (void)call;
    require(ucc_collective_post(request));
    ucc_status_t status;
    while ((status = ucc_collective_test(request)) > UCC_OK) progress();
    require(status);
}

void contender_release(collective_call *call) {
    require(ucc_collective_finalize(request));
    call_free_private(call);
}

void contender_close(void) {
    while (ucc_team_destroy(members) == UCC_INPROGRESS) progress();
    ucc_context_destroy(context);
    ucc_finalize(library);
}
