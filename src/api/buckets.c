/* Exported functions of gradient buckets. */
#include "train/buckets.h"

#include <math.h>
#include <string.h>

#include "api/set_checks.h"
#include "api/tensor_list.h"
#include "base/dtype.h"
#include "base/limits.h"
#include "train/device/set.h"
#include "train/device_scaler.h"
#include "train/drift.h"
#include "train/strategy.h"

static ddp_status check_method(const ddp_comm *comm, const ddp_buckets_options *options) {
    const char *problem = NULL;
    ddp_dtype wire = options->compression;
    if (wire && wire != DDP_BFLOAT16 && wire != DDP_FLOAT16) {
        problem = "compression must be bfloat16 or float16, or be left out.";
    } else if (options->error_feedback != 0 && options->error_feedback != 1) {
        problem = "error_feedback must be 0 or 1.";
    } else if (options->error_feedback && !wire) {
        problem = "error_feedback needs compression. Give both or neither.";
    } else if (options->reduce && wire) {
        problem = "reduce takes the place of the reduction that compression applies to. Give one "
                  "of them.";
    } else if (options->reduce_comm && !options->reduce) {
        problem = "reduce_comm is only for reduce. Give both or neither.";
    } else if (options->reduce_comm == comm) {
        problem = "reduce_comm is the set's own communicator, whose order the reductions would "
                  "upset. Split one off for them.";
    }
    if (problem) return status_fail(DDP_ERROR_ARGUMENT, "ddp_buckets_create: %s", problem);
    return options->reduce_comm ? check_comm(options->reduce_comm, "ddp_buckets_create") : DDP_OK;
}

static ddp_status check_strategy(const ddp_buckets_options *options) {
    const strategy_functions *chosen = strategy_find(options->strategy);
    const char *problem = NULL;
    if (!chosen) {
        problem = "strategy is unknown. Pass a constant such as DDP_STRATEGY_SHARDED.";
    } else if (options->strategy != DDP_STRATEGY_ALLREDUCE && options->reduce) {
        problem = "reduce takes the place of the strategy's reduction. Give one of them.";
    } else if (chosen->holds_parameters && options->on_bucket) {
        problem = "with this strategy no rank gets a whole bucket. Leave on_bucket null.";
    } else if (options->staleness && options->strategy != DDP_STRATEGY_PARAMETER_SERVER) {
        problem = "staleness is only for a parameter server. Leave it 0.";
    } else if (options->staleness < -1) {
        problem = "staleness must be 0 or more, or -1 for no bound.";
    } else if (options->shared_servers < -1) {
        problem = "shared_servers must be a number of ranks, or -1 for none.";
    }
    if (problem) return status_fail(DDP_ERROR_ARGUMENT, "ddp_buckets_create: %s", problem);
    if (chosen->has_servers && (options->device_type || options->compression)) {
        return status_fail(DDP_ERROR_UNSUPPORTED,
                           "ddp_buckets_create: the %s strategy takes only uncompressed buckets on "
                           "the host. For %s, use DDP_STRATEGY_ALLREDUCE or DDP_STRATEGY_SHARDED.",
                           chosen->name, options->device_type ? "a device" : "compression");
    }
    if (options->strategy != DDP_STRATEGY_SHARDED_GRADIENTS || !options->device_type) return DDP_OK;
    return status_fail(DDP_ERROR_UNSUPPORTED,
                       "ddp_buckets_create: a device keeps whole gradients. Use "
                       "DDP_STRATEGY_SHARDED there.");
}

ddp_status ddp_buckets_create(ddp_comm *comm, const ddp_buckets_options *options,
                              ddp_buckets **buckets) {
    ddp_status status = check_not_null((const void *)buckets, __func__, "buckets");
    if (status != DDP_OK) return status;
    *buckets = NULL;
    ddp_buckets_options chosen;
    status = check_comm(comm, __func__);
    if (status == DDP_OK)
        status = read_struct(&chosen, sizeof chosen, options, __func__, "options");
    if (status == DDP_OK) status = check_method(comm, &chosen);
    if (status == DDP_OK) status = check_known_device(chosen.device_type, __func__);
    if (status == DDP_OK) status = check_strategy(&chosen);
    return status == DDP_OK ? buckets_create(comm, &chosen, buckets) : status;
}

ddp_status ddp_buckets_destroy(ddp_buckets *buckets) {
    if (!buckets) return DDP_OK;
    ddp_status status = check_set(buckets, __func__);
    if (status == DDP_OK) buckets_destroy(buckets);
    return status;
}

ddp_status ddp_buckets_declare(ddp_buckets *buckets, const ddp_tensor *tensor, int32_t *index) {
    ddp_tensor given;
    size_t bytes = 0;
    ddp_status status = check_set(buckets, __func__);
    if (status == DDP_OK) status = check_not_null(tensor, __func__, "tensor");
    if (status == DDP_OK) status = read_struct(&given, sizeof given, tensor, __func__, "tensor");
    if (status == DDP_OK) status = check_known_device(given.device_type, __func__);
    if (status == DDP_OK) status = check_elements(given.count, given.dtype, 1, __func__, &bytes);
    if (status != DDP_OK) return status;
    if (given.device_type != buckets->options.device_type) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: device_type is %d, but the set's is %d. Give the set's options the "
                           "device of its tensors, and use a set for each.",
                           __func__, given.device_type, buckets->options.device_type);
    }
    if (!dtype_is_float(given.dtype)) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: dtype is %s, but gradients are floating-point. Reduce integers "
                           "with ddp_allreduce.",
                           __func__, dtype_name(given.dtype));
    }
    if (given.name && strnlen(given.name, LIMIT_NAME_BYTES + 1) > LIMIT_NAME_BYTES) {
        return status_fail(DDP_ERROR_ARGUMENT, "%s: name is longer than %d bytes. Shorten it.",
                           __func__, LIMIT_NAME_BYTES);
    }
    return buckets_declare(buckets, &given, index);
}

ddp_status ddp_buckets_commit(ddp_buckets *buckets) {
    ddp_status status = check_set(buckets, __func__);
    return status == DDP_OK ? buckets_commit(buckets) : status;
}

int32_t ddp_buckets_count(const ddp_buckets *buckets) {
    return buckets && buckets->is_committed ? buckets->bucket_count : -1;
}

ddp_status ddp_buckets_gradient(const ddp_buckets *buckets, int32_t index, ddp_region *region) {
    ddp_status status = check_committed(buckets, __func__);
    if (status == DDP_OK) status = check_index(index, buckets->tensor_count, __func__, "tensors");
    if (status != DDP_OK) return status;
    const gradient *tensor = &buckets->tensors[index];
    const ddp_region ours = tensor_region(tensor, tensor_data(buckets, tensor));
    return write_struct(region, &ours, sizeof ours, __func__, "region");
}

ddp_status ddp_buckets_bucket(const ddp_buckets *buckets, int32_t index, ddp_region *region) {
    ddp_status status = check_committed(buckets, __func__);
    if (status == DDP_OK) status = check_index(index, buckets->bucket_count, __func__, "buckets");
    if (status != DDP_OK) return status;
    const ddp_region ours = bucket_region(&buckets->buckets[index]);
    return write_struct(region, &ours, sizeof ours, __func__, "region");
}

ddp_status ddp_buckets_residual(const ddp_buckets *buckets, int32_t index, ddp_region *region) {
    ddp_status status = check_committed(buckets, __func__);
    if (status == DDP_OK) status = check_index(index, buckets->tensor_count, __func__, "tensors");
    if (status != DDP_OK) return status;
    context_lock(buckets->comm->context);
    bool is_in_step = buckets->step.state == STEP_OPEN || buckets->step.state == STEP_ENDING;
    const ddp_region ours = residuals_region(buckets, &buckets->tensors[index]);
    context_unlock(buckets->comm->context);
    if (!is_in_step) return write_struct(region, &ours, sizeof ours, __func__, "region");
    return status_fail(DDP_ERROR_STATE, "%s: a step is using the residuals. Ask between steps.",
                       __func__);
}

ddp_status ddp_buckets_watch(ddp_buckets *buckets, int32_t index, const void *parameter,
                             size_t bytes) {
    ddp_status status = check_set(buckets, __func__);
    if (status == DDP_OK) status = check_index(index, buckets->tensor_count, __func__, "tensors");
    if (status == DDP_OK && buckets->device && parameter)
        status = device_set_check_memory(buckets, parameter, bytes, __func__, "parameter");
    if (status != DDP_OK) return status;
    buckets->tensors[index].parameter = parameter;
    buckets->tensors[index].parameter_bytes = parameter ? bytes : 0;
    return DDP_OK;
}

int32_t ddp_buckets_next_watched(const ddp_buckets *buckets) {
    return buckets ? drift_tensor_of_step(buckets, buckets->step.number + 1) : -1;
}

static ddp_status check_on_device(const ddp_buckets *set, const char *function) {
    if (set->device) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: the set is on the host. Give its options a device_type first.",
                       function);
}

ddp_status ddp_buckets_set_stream(ddp_buckets *buckets, void *stream) {
    ddp_status status = check_set(buckets, __func__);
    if (status == DDP_OK) status = check_on_device(buckets, __func__);
    return status == DDP_OK ? device_set_use_stream(buckets, stream, __func__) : status;
}

static ddp_status check_term(double value, bool may_be_zero, const char *function,
                             const char *argument) {
    if (isfinite(value) && (value > 0 || (may_be_zero && value == 0))) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT, "%s: %s is %g. It must be finite and %s.", function,
                       argument, value, may_be_zero ? "not negative" : "above 0");
}

static ddp_status begin(ddp_buckets *set, step_terms terms, const ddp_scaler *scaler,
                        const char *function) {
    ddp_status status = check_set(set, function);
    if (status == DDP_OK) status = check_term(terms.weight, true, function, "weight");
    if (status == DDP_OK) status = check_term(terms.multiplier, true, function, "multiplier");
    if (status == DDP_OK) status = check_term(terms.loss_scale, false, function, "loss_scale");
    return status == DDP_OK ? step_begin(set, terms, scaler, function) : status;
}

ddp_status ddp_buckets_begin(ddp_buckets *buckets, double weight, double multiplier,
                             double loss_scale) {
    return begin(buckets, (step_terms){weight, multiplier, loss_scale, 0}, NULL, __func__);
}

ddp_status ddp_buckets_begin_with_scaler(ddp_buckets *buckets, double weight, double multiplier,
                                         const ddp_scaler *scaler) {
    ddp_status status = check_not_null(scaler, __func__, "scaler");
    if (status != DDP_OK) return status;
    bool stays_on_device = buckets && buckets->device && scaler_device(scaler);
    double scale = stays_on_device ? 1 : ddp_scaler_scale(scaler);
    return begin(buckets, (step_terms){weight, multiplier, scale, 0},
                 stays_on_device ? scaler : NULL, __func__);
}

ddp_status ddp_buckets_ready(ddp_buckets *buckets, int32_t index) {
    ddp_status status = check_committed(buckets, __func__);
    if (status == DDP_OK) status = check_index(index, buckets->tensor_count, __func__, "tensors");
    return status == DDP_OK ? step_ready(buckets, index) : status;
}

static ddp_status end_step(ddp_buckets *set, bool cancels, const char *function, ddp_work **work) {
    if (work) *work = NULL;
    ddp_status status = check_set(set, function);
    return status == DDP_OK ? step_end(set, cancels, function, work) : status;
}

ddp_status ddp_buckets_finish(ddp_buckets *buckets, ddp_work **work) {
    return end_step(buckets, false, __func__, work);
}

ddp_status ddp_buckets_cancel(ddp_buckets *buckets, ddp_work **work) {
    return end_step(buckets, true, __func__, work);
}

static ddp_status get_result(ddp_buckets *set, bool waits, const char *function,
                             ddp_step_result *result) {
    ddp_step_result ours;
    ddp_status status = check_set(set, function);
    if (status == DDP_OK) status = outcome_result(set, waits, function, &ours);
    return status == DDP_OK ? write_struct(result, &ours, sizeof ours, function, "result") : status;
}

ddp_status ddp_buckets_result(ddp_buckets *buckets, ddp_step_result *result) {
    return get_result(buckets, true, __func__, result);
}

ddp_status ddp_buckets_peek(ddp_buckets *buckets, ddp_step_result *result) {
    return get_result(buckets, false, __func__, result);
}

ddp_status ddp_buckets_device_statistics(ddp_buckets *buckets, ddp_device_statistics **statistics) {
    ddp_status status = check_committed(buckets, __func__);
    if (status == DDP_OK) status = check_on_device(buckets, __func__);
    if (status == DDP_OK) status = check_not_null((const void *)statistics, __func__, "statistics");
    if (status == DDP_OK) *statistics = &buckets->device->figures->current;
    return status;
}

ddp_status ddp_buckets_statistics(ddp_buckets *buckets, ddp_statistics *statistics) {
    ddp_statistics ours;
    ddp_status status = check_set(buckets, __func__);
    if (status == DDP_OK) status = outcome_statistics(buckets, __func__, &ours);
    if (status != DDP_OK) return status;
    return write_struct(statistics, &ours, sizeof ours, __func__, "statistics");
}

ddp_status ddp_buckets_clip(ddp_buckets *buckets, ddp_clip kind, double limit,
                            const ddp_statistics *statistics) {
    ddp_statistics given;
    ddp_status status = check_set(buckets, __func__);
    if (status == DDP_OK) status = check_clip(kind, limit, __func__);
    if (status == DDP_OK && statistics) status = read_statistics(&given, statistics, __func__);
    return status == DDP_OK ? outcome_clip(buckets, kind, limit, statistics ? &given : NULL)
                            : status;
}
