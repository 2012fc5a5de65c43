/* Exported functions that scale, cast, measure and clip any tensors. */
#include "train/tensors.h"

#include <float.h>
#include <stdlib.h>

#include "api/checks.h"
#include "api/tensor_list.h"
#include "comm/comm.h"

static ddp_status read_options(const ddp_call_options *options, const char *function,
                               const kernel_set **kernels) {
    ddp_call_options given;
    ddp_status status = read_struct(&given, sizeof given, options, function, "options");
    if (status == DDP_OK) status = check_host_device(given.device_type, function);
    if (status == DDP_OK && (given.stream || given.group)) {
        status = status_fail(
            DDP_ERROR_ARGUMENT,
            "%s: a pass over host memory takes no stream and joins no group. Leave both null.",
            function);
    }
    return status == DDP_OK ? tensors_select_kernels(kernels) : status;
}

static ddp_status read_floats(const ddp_tensor *theirs, size_t count, const char *function,
                              const char *argument, ddp_tensor **ours) {
    ddp_status status = read_tensor_list(theirs, count, function, argument, ours);
    for (size_t i = 0; status == DDP_OK && i < count; i++) {
        if (dtype_is_float((*ours)[i].dtype)) continue;
        status =
            status_fail(DDP_ERROR_ARGUMENT, "%s: %s[%zu] is %s. Pass only floating-point tensors.",
                        function, argument, i, dtype_name((*ours)[i].dtype));
    }
    return status;
}

static bool overlap(const ddp_tensor *one, const ddp_tensor *other) {
    uintptr_t start = (uintptr_t)one->data;
    uintptr_t other_start = (uintptr_t)other->data;
    return start < other_start + other->count * dtype_size(other->dtype) &&
           other_start < start + one->count * dtype_size(one->dtype);
}

static ddp_status check_pair(const ddp_tensor *in, const ddp_tensor *out, size_t index,
                             const char *function) {
    const char *remedy = NULL;
    if (in->count != out->count) {
        remedy = "Give both the same count.";
    } else if ((in->dtype == DDP_FLOAT64) != (out->dtype == DDP_FLOAT64)) {
        remedy = "Casts are only among float32, float16 and bfloat16.";
    } else if (overlap(in, out)) {
        remedy = "They overlap; to work in place, scale.";
    }
    if (!remedy) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: in[%zu] has %zu %s values and out[%zu] has %zu %s values. %s", function,
                       index, in->count, dtype_name(in->dtype), index, out->count,
                       dtype_name(out->dtype), remedy);
}

typedef struct {
    tensor_pass pass;
    const ddp_tensor *in, *out;
    size_t count;
    bool is_in_place; /* and has no `out` */
} request;

static ddp_status check_factor(double factor, const char *function) {
    if (factor >= -FLT_MAX && factor <= FLT_MAX) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT, "%s: factor is %g. It must be finite as a float32.",
                       function, factor);
}

static ddp_status run(request asked, ddp_statistics *statistics, const ddp_call_options *options,
                      const char *function) {
    const kernel_set *kernels = NULL;
    ddp_tensor *in = NULL;
    ddp_tensor *out = NULL;
    ddp_status status = read_options(options, function, &kernels);
    if (status == DDP_OK) status = check_factor(asked.pass.operand, function);
    if (status == DDP_OK && statistics)
        status = check_struct_size(statistics, function, "statistics");
    if (status == DDP_OK)
        status =
            read_floats(asked.in, asked.count, function, asked.is_in_place ? "tensors" : "in", &in);
    if (status == DDP_OK && !asked.is_in_place) {
        status = read_floats(asked.out, asked.count, function, "out", &out);
        for (size_t i = 0; status == DDP_OK && i < asked.count; i++)
            status = check_pair(&in[i], &out[i], i, function);
    }
    if (status == DDP_OK) {
        const ddp_statistics found =
            tensors_transform(kernels, asked.pass, in, asked.is_in_place ? in : out, asked.count);
        if (statistics)
            status = write_struct(statistics, &found, sizeof found, function, "statistics");
    }
    free(in);
    free(out);
    return status;
}

ddp_status ddp_tensors_scale(const ddp_tensor *tensors, size_t count, double factor,
                             ddp_statistics *statistics, const ddp_call_options *options) {
    const tensor_pass pass = {factor == 1 ? TRANSFORM_MEASURE : TRANSFORM_SCALE, factor};
    return run((request){pass, tensors, NULL, count, true}, statistics, options, __func__);
}

ddp_status ddp_tensors_copy(const ddp_tensor *in, const ddp_tensor *out, size_t count,
                            double factor, ddp_statistics *statistics,
                            const ddp_call_options *options) {
    const request asked = {{TRANSFORM_SCALE, factor}, in, out, count, false};
    return run(asked, statistics, options, __func__);
}

ddp_status ddp_tensors_add(const ddp_tensor *in, const ddp_tensor *out, size_t count, double factor,
                           ddp_statistics *statistics, const ddp_call_options *options) {
    const request asked = {{TRANSFORM_ADD, factor}, in, out, count, false};
    return run(asked, statistics, options, __func__);
}

ddp_status ddp_tensors_clip(const ddp_tensor *tensors, size_t count, ddp_clip kind, double limit,
                            const ddp_statistics *statistics, const ddp_call_options *options) {
    const kernel_set *kernels = NULL;
    ddp_tensor *ours = NULL;
    ddp_statistics given;
    tensor_pass pass;
    ddp_status status = read_options(options, __func__, &kernels);
    if (status == DDP_OK) status = check_clip(kind, limit, __func__);
    if (status == DDP_OK) status = read_statistics(&given, statistics, __func__);
    if (status == DDP_OK) status = read_floats(tensors, count, __func__, "tensors", &ours);
    if (status == DDP_OK && tensors_plan_clip(kind, limit, &given, &pass))
        tensors_transform(kernels, pass, ours, ours, count);
    free(ours);
    return status;
}

ddp_status ddp_combine_statistics(ddp_comm *comm, ddp_statistics *statistics) {
    ddp_status status = check_comm(comm, __func__);
    if (status != DDP_OK) return status;
    ddp_statistics ours;
    status = read_statistics(&ours, statistics, __func__);
    if (status != DDP_OK) {
        comm_refuse(comm, status_message());
        return status;
    }
    status = statistics_combine(comm, &ours);
    if (status != DDP_OK) return status;
    return write_struct(statistics, &ours, sizeof ours, __func__, "statistics");
}
