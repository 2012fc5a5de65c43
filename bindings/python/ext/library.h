/* Loads libddp.so.1 and holds its functions. */
#ifndef DDP_PYTHON_LIBRARY_H
#define DDP_PYTHON_LIBRARY_H

#include "common.h"

#define LIBRARY_FUNCTIONS(X)                                                                       \
    X(ddp_status_name)                                                                             \
    X(ddp_last_error)                                                                              \
    X(ddp_version)                                                                                 \
    X(ddp_get_info)                                                                                \
    X(ddp_get_device_info)                                                                         \
    X(ddp_setting_count)                                                                           \
    X(ddp_get_setting)                                                                             \
    X(ddp_set_log_callback)                                                                        \
    X(ddp_dtype_size)                                                                              \
    X(ddp_dtype_name)                                                                              \
    X(ddp_comm_create)                                                                             \
    X(ddp_comm_split)                                                                              \
    X(ddp_comm_subset)                                                                             \
    X(ddp_comm_destroy)                                                                            \
    X(ddp_comm_attach_device)                                                                      \
    X(ddp_comm_device_transport)                                                                   \
    X(ddp_comm_synchronize)                                                                        \
    X(ddp_comm_rank)                                                                               \
    X(ddp_comm_size)                                                                               \
    X(ddp_comm_host)                                                                               \
    X(ddp_comm_job_rank)                                                                           \
    X(ddp_comm_abort)                                                                              \
    X(ddp_comm_shrink)                                                                             \
    X(ddp_comm_request_stop)                                                                       \
    X(ddp_comm_should_stop)                                                                        \
    X(ddp_comm_history)                                                                            \
    X(ddp_comm_write_timeline)                                                                     \
    X(ddp_comm_refuse)                                                                             \
    X(ddp_comm_failure)                                                                            \
    X(ddp_comm_counters)                                                                           \
    X(ddp_mem_alloc)                                                                               \
    X(ddp_mem_free)                                                                                \
    X(ddp_work_test)                                                                               \
    X(ddp_work_wait)                                                                               \
    X(ddp_work_wait_on_stream)                                                                     \
    X(ddp_work_on_complete)                                                                        \
    X(ddp_work_release)                                                                            \
    X(ddp_allreduce)                                                                               \
    X(ddp_broadcast)                                                                               \
    X(ddp_allgather)                                                                               \
    X(ddp_reduce)                                                                                  \
    X(ddp_reduce_scatter)                                                                          \
    X(ddp_gather)                                                                                  \
    X(ddp_scatter)                                                                                 \
    X(ddp_alltoall)                                                                                \
    X(ddp_barrier)                                                                                 \
    X(ddp_allgatherv)                                                                              \
    X(ddp_reduce_scatterv)                                                                         \
    X(ddp_gatherv)                                                                                 \
    X(ddp_scatterv)                                                                                \
    X(ddp_alltoallv)                                                                               \
    X(ddp_send)                                                                                    \
    X(ddp_recv)                                                                                    \
    X(ddp_group_create)                                                                            \
    X(ddp_group_submit)                                                                            \
    X(ddp_group_destroy)                                                                           \
    X(ddp_buckets_create)                                                                          \
    X(ddp_buckets_destroy)                                                                         \
    X(ddp_buckets_declare)                                                                         \
    X(ddp_buckets_commit)                                                                          \
    X(ddp_buckets_count)                                                                           \
    X(ddp_buckets_gradient)                                                                        \
    X(ddp_buckets_bucket)                                                                          \
    X(ddp_check_replicas)                                                                          \
    X(ddp_buckets_watch)                                                                           \
    X(ddp_buckets_next_watched)                                                                    \
    X(ddp_buckets_begin)                                                                           \
    X(ddp_buckets_begin_with_scaler)                                                               \
    X(ddp_buckets_set_stream)                                                                      \
    X(ddp_buckets_ready)                                                                           \
    X(ddp_buckets_finish)                                                                          \
    X(ddp_buckets_cancel)                                                                          \
    X(ddp_buckets_residual)                                                                        \
    X(ddp_buckets_statistics)                                                                      \
    X(ddp_buckets_device_statistics)                                                               \
    X(ddp_buckets_peek)                                                                            \
    X(ddp_buckets_clip)                                                                            \
    X(ddp_buckets_parameter)                                                                       \
    X(ddp_buckets_update)                                                                          \
    X(ddp_buckets_shard)                                                                           \
    X(ddp_buckets_gather_state)                                                                    \
    X(ddp_buckets_load_state)                                                                      \
    X(ddp_buckets_state_bytes)                                                                     \
    X(ddp_buckets_settle)                                                                          \
    X(ddp_buckets_lost_workers)                                                                    \
    X(ddp_server_create)                                                                           \
    X(ddp_server_destroy)                                                                          \
    X(ddp_server_address)                                                                          \
    X(ddp_server_get_load)                                                                         \
    X(ddp_tensors_scale)                                                                           \
    X(ddp_tensors_copy)                                                                            \
    X(ddp_tensors_add)                                                                             \
    X(ddp_tensors_clip)                                                                            \
    X(ddp_combine_statistics)                                                                      \
    X(ddp_sampler_steps)                                                                           \
    X(ddp_sampler_batch)                                                                           \
    X(ddp_pipeline_schedule)                                                                       \
    X(ddp_pipeline_split_batch)                                                                    \
    X(ddp_pipeline_split_layers)                                                                   \
    X(ddp_scaler_create)                                                                           \
    X(ddp_scaler_destroy)                                                                          \
    X(ddp_scaler_scale)                                                                            \
    X(ddp_scaler_update)                                                                           \
    X(ddp_scaler_move)                                                                             \
    X(ddp_scaler_update_on_device)                                                                 \
    X(ddp_scaler_get_state)                                                                        \
    X(ddp_scaler_set_state)                                                                        \
    X(ddp_scaler_save)                                                                             \
    X(ddp_scaler_load)                                                                             \
    X(ddp_buckets_result)

typedef struct library_functions {
#define DECLARE(name) __typeof__(name) *(name);
    LIBRARY_FUNCTIONS(DECLARE)
#undef DECLARE
} library_functions;

extern library_functions lib;

/* Adds VERSION, LIBRARY_PATH and FUNCTIONS to the module. */
bool library_load(PyObject *module);

#endif
