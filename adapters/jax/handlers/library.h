/* libddp's functions, from the copy that the Python binding has loaded. */
#ifndef DDP_JAX_LIBRARY_H
#define DDP_JAX_LIBRARY_H

#include "ddp_abi.h"

/* For ctypes and XLA. */
#define EXPORTED __attribute__((visibility("default")))

/* clang-format off */
#define LIBRARY_FUNCTIONS(X) \
    X(ddp_allgather) X(ddp_allreduce) X(ddp_alltoall) X(ddp_alltoallv) X(ddp_barrier) \
    X(ddp_broadcast) X(ddp_buckets_begin) X(ddp_buckets_clip) X(ddp_buckets_commit) \
    X(ddp_buckets_create) X(ddp_buckets_declare) X(ddp_buckets_destroy) X(ddp_buckets_finish) \
    X(ddp_buckets_peek) X(ddp_buckets_ready) X(ddp_buckets_set_stream) X(ddp_buckets_statistics) \
    X(ddp_buckets_gather_state) X(ddp_buckets_load_state) X(ddp_buckets_parameter) \
    X(ddp_buckets_lost_workers) X(ddp_buckets_settle) X(ddp_buckets_shard) X(ddp_buckets_update) \
    X(ddp_buckets_gradient) X(ddp_comm_abort) X(ddp_comm_rank) X(ddp_comm_refuse) \
    X(ddp_comm_request_stop) X(ddp_comm_size) X(ddp_dtype_size) X(ddp_group_create) \
    X(ddp_group_destroy) X(ddp_group_submit) X(ddp_last_error) X(ddp_mem_alloc) \
    X(ddp_mem_free) X(ddp_reduce_scatter) \
    X(ddp_scaler_create) X(ddp_scaler_destroy) X(ddp_scaler_get_state) X(ddp_scaler_scale) \
    X(ddp_scaler_update) X(ddp_status_name) X(ddp_tensors_copy)
/* clang-format on */

typedef struct {
#define FIELD(name) __typeof__(name) *(name);
    LIBRARY_FUNCTIONS(FIELD)
#undef FIELD
} library_functions;

extern library_functions lib;

/* Null, or why the library cannot be used. */
EXPORTED const char *ddp_jax_load(const char *path);

#endif
