/* Exported functions that scale, cast, measure and clip any tensors. */
#include "train/tensors.h"

#include <float.h>
#include <stdlib.h>

#include "api/checks.h"
#include "api/local_call.h"
#include "api/tensor_list.h"
#include "comm/comm.h"
#include "train/device_scaler.h"
#include "train/scaler.h"
#include "train/tensors_on_device.h"

static ddp_status check_place(const local_call *call, const ddp_tensor *tensor, gpu_range *known,
                              const char *function) {
    if (tensor->count == 0) return DDP_OK;
    if (tensor->device_type != call->options.device_type) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: the options have device_type %d, but a tensor has %d. Make a call "
                           "for each device.",
                           function, call->options.device_type, tensor->device_type);
    }
    if (!call->device) return DDP_OK;
    size_t size = dtype_size(tensor->dtype);
    if ((uintptr_t)tensor->data & (size - 1)) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: on a device, %s data (%p) must be aligned to %zu bytes.", function,
                           dtype_name(tensor->dtype), tensor->data, size);
    }
    return gpu_check_memory_near(call->device, known, tensor->data, tensor->count * size, function,
                                 "a tensor's data");
}

static ddp_status read_floats(const local_call *call, const ddp_tensor *theirs, size_t count,
                              const char *function, const char *argument, ddp_tensor **ours) {
    ddp_status status = read_tensor_list(theirs, count, function, argument, ours);
    gpu_range known = {0};
    for (size_t i = 0; status == DDP_OK && i < count; i++) {
        const ddp_tensor *tensor = &(*ours)[i];
        if (!dtype_is_float(tensor->dtype)) {
            return status_fail(DDP_ERROR_ARGUMENT,
                               "%s: %s[%zu] is %s. Pass only floating-point tensors.", function,
                               argument, i, dtype_name(tensor->dtype));
        }
        status = check_place(call, tensor, &known, function);
        if (status != DDP_OK)
            status_set_message("%s The tensor is %s[%zu].", status_message(), argument, i);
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

/* Divides the operand by the options' loss scale, or leaves that to the device if it lies there. */
static ddp_status unscale(const local_call *call, gpu_pass *pass, const char *function) {
    const ddp_scaler *scaler = call->options.unscale;
    if (!scaler) return DDP_OK;
    if (call->device && scaler_device(scaler)) {
        ddp_status status = local_call_check_scaler(call, scaler, function);
        if (status != DDP_OK) return status;
        return scaler_share_scale(scaler, call->options.stream, &pass->divisor);
    }
    scaler_values values;
    ddp_status status = scaler_read(scaler, &values);
    if (status != DDP_OK) return status;
    pass->operand = scaler_unscale(&values, pass->operand);
    return check_factor(pass->operand, function);
}

/* `found` may be NULL. */
static ddp_status transform(const local_call *call, gpu_pass pass, const ddp_tensor *in,
                            const ddp_tensor *out, size_t count, ddp_statistics *found) {
    if (call->device) {
        return tensors_transform_on_device(call->device, pass, in, out, count, call->options.stream,
                                           found);
    }
    const kernel_set *kernels = NULL;
    ddp_status status = tensors_select_kernels(&kernels);
    if (status != DDP_OK) return status;
    const ddp_statistics result =
        tensors_transform(kernels, (tensor_pass){pass.op, pass.operand}, in, out, count);
    if (found) *found = result;
    return DDP_OK;
}

static ddp_status run_checked(const local_call *call, request asked, ddp_statistics *statistics,
                              const char *function) {
    gpu_pass pass = {.op = asked.pass.op,
                     .operand = asked.pass.operand,
                     .statistics = call->options.device_statistics};
    ddp_status status = DDP_OK;
    if (pass.statistics)
        status = local_call_check_statistics(call, pass.statistics, function, "device_statistics");
    if (status == DDP_OK) status = unscale(call, &pass, function);
    if (status != DDP_OK) return status;
    if (asked.is_in_place && pass.operand == 1 && !pass.divisor) pass.op = TRANSFORM_MEASURE;
    ddp_statistics found;
    status = transform(call, pass, asked.in, asked.out, asked.count, statistics ? &found : NULL);
    if (status != DDP_OK || !statistics) return status;
    return write_struct(statistics, &found, sizeof found, function, "statistics");
}

static ddp_status run(request asked, ddp_statistics *statistics, const ddp_call_options *options,
                      const char *function) {
    local_call call;
    ddp_tensor *in = NULL;
    ddp_tensor *out = NULL;
    ddp_status status = local_call_begin(&call, options, function);
    if (status == DDP_OK) status = check_factor(asked.pass.operand, function);
    if (status == DDP_OK && statistics)
        status = check_struct_size(statistics, function, "statistics");
    if (status == DDP_OK) {
        status = read_floats(&call, asked.in, asked.count, function,
                             asked.is_in_place ? "tensors" : "in", &in);
    }
    if (status == DDP_OK && !asked.is_in_place) {
        status = read_floats(&call, asked.out, asked.count, function, "out", &out);
        for (size_t i = 0; status == DDP_OK && i < asked.count; i++)
            status = check_pair(&in[i], &out[i], i, function);
    }
    asked.in = in;
    asked.out = asked.is_in_place ? in : out;
    if (status == DDP_OK) status = run_checked(&call, asked, statistics, function);
    local_call_end(&call);
    free(in);
    free(out);
    return status;
}

ddp_status ddp_tensors_scale(const ddp_tensor *tensors, size_t count, double factor,
                             ddp_statistics *statistics, const ddp_call_options *options) {
    const request asked = {{TRANSFORM_SCALE, factor}, tensors, NULL, count, true};
    return run(asked, statistics, options, __func__);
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

/* Leaves the pass at TRANSFORM_MEASURE, with no clip, if there is nothing to do. */
static ddp_status plan_clip(const local_call *call, ddp_clip kind, double limit,
                            const ddp_statistics *statistics, const char *function,
                            gpu_pass *pass) {
    const ddp_device_statistics *on_device = call->options.device_statistics;
    if (call->options.unscale) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: a clip has no factor to unscale. Unscale the tensors first, and "
                           "leave the option null.",
                           function);
    }
    if (!statistics && on_device) {
        *pass = (gpu_pass){.operand = limit, .guard = on_device, .clip = kind};
        return local_call_check_statistics(call, on_device, function, "device_statistics");
    }
    ddp_statistics given;
    tensor_pass planned;
    ddp_status status = read_statistics(&given, statistics, function);
    if (status == DDP_OK && tensors_plan_clip(kind, limit, &given, &planned))
        *pass = (gpu_pass){.op = planned.op, .operand = planned.operand};
    return status;
}

ddp_status ddp_tensors_clip(const ddp_tensor *tensors, size_t count, ddp_clip kind, double limit,
                            const ddp_statistics *statistics, const ddp_call_options *options) {
    local_call call;
    ddp_tensor *ours = NULL;
    gpu_pass pass = {.op = TRANSFORM_MEASURE};
    ddp_status status = local_call_begin(&call, options, __func__);
    if (status == DDP_OK) status = check_clip(kind, limit, __func__);
    if (status == DDP_OK) status = plan_clip(&call, kind, limit, statistics, __func__, &pass);
    if (status == DDP_OK) status = read_floats(&call, tensors, count, __func__, "tensors", &ours);
    if (status == DDP_OK && (pass.clip || pass.op != TRANSFORM_MEASURE))
        status = transform(&call, pass, ours, ours, count, NULL);
    local_call_end(&call);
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
