#include "api/call.h"

#include "api/checks.h"
#include "comm/comm.h"
#include "comm/context.h"
#include "comm/device/calls.h"
#include "comm/group.h"
#include "comm/work.h"

static ddp_status check_op(const call_arguments *given) {
    if (!reduction_name(given->op)) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: op %d is unknown. Pass a constant such as DDP_SUM.",
                           given->function, given->op);
    }
    if (given->op < DDP_BIT_AND || !dtype_is_float(given->dtype)) return DDP_OK;
    return status_fail(DDP_ERROR_ARGUMENT,
                       "%s: %s is for integers, but dtype is %s. Cast the values first.",
                       given->function, reduction_name(given->op), dtype_name(given->dtype));
}

static ddp_status check_message(const ddp_comm *comm, const call_arguments *given) {
    bool receives = given->kind == COLLECTIVE_RECEIVE;
    ddp_status status = DDP_OK;
    if (!receives || given->peer != DDP_ANY_RANK)
        status = check_rank(comm, given->peer, given->function, receives ? "from" : "to");
    if (status != DDP_OK) return status;
    if (given->tag < (receives ? DDP_ANY_TAG : 0)) {
        return status_fail(DDP_ERROR_ARGUMENT, "%s: tag %d is negative. Give 0 or more%s.",
                           given->function, given->tag, receives ? ", or DDP_ANY_TAG" : "");
    }
    return given->message ? check_struct_size(given->message, given->function, "message") : DDP_OK;
}

static ddp_status describe(ddp_comm *comm, const call_arguments *given, submission *asked) {
    if (given->kind == COLLECTIVE_BARRIER) return DDP_OK;
    const collective_shape *shape = &collective_shapes[given->kind];
    ddp_status status = check_dtype(given->dtype, given->function);
    if (status == DDP_OK && shape->reduces) status = check_op(given);
    if (status == DDP_OK && (shape->root_sends || shape->root_receives))
        status = check_rank(comm, given->root, given->function, "root");
    if (status == DDP_OK && collective_is_message(&asked->call))
        status = check_message(comm, given);
    return status == DDP_OK ? blocks_describe(comm, given, asked) : status;
}

/* Sets *group as soon as the call is known to be meant for it. */
__attribute__((noinline)) static ddp_status read_options(const ddp_comm *comm,
                                                         const ddp_call_options *options,
                                                         bool has_work, const char *function,
                                                         submission *asked, ddp_group **group) {
    ddp_call_options chosen;
    ddp_status status = read_struct(&chosen, sizeof chosen, options, function, "options");
    if (status != DDP_OK) return status;
    if (chosen.group && chosen.group->comm != comm) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: the group belongs to another communicator. Create one for each.",
                           function);
    }
    *group = chosen.group;
    if (chosen.group && has_work) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: a call in a group has no work of its own. Leave it null, and take "
                           "that of ddp_group_submit.",
                           function);
    }
    status = check_known_device(chosen.device_type, function);
    if (status == DDP_OK) status = check_timeout(chosen.timeout_seconds, function);
    if (status != DDP_OK) return status;
    if (chosen.device_statistics || chosen.unscale) {
        return status_fail(DDP_ERROR_ARGUMENT,
                           "%s: device_statistics and unscale are for the ddp_tensors functions. "
                           "Leave both null.",
                           function);
    }
    if (chosen.device_type == DDP_DEVICE_CUDA) {
        asked->stream = chosen.stream;
        status = gpu_open(chosen.device_index, function, &asked->device);
        if (status != DDP_OK) return status;
    } else if (chosen.stream) {
        return status_fail(DDP_ERROR_ARGUMENT, "%s: host memory has no stream. Leave it null.",
                           function);
    }
    collective_set_label(&asked->call, chosen.label);
    asked->timeout = chosen.timeout_seconds;
    return DDP_OK;
}

ddp_status call_make(ddp_comm *comm, const call_arguments *given, const ddp_call_options *options,
                     ddp_work **work) {
    if (work) *work = NULL;
    ddp_status status = check_comm(comm, given->function);
    if (status != DDP_OK) return status;

    ddp_work blocking; /* a call that blocks is described where it will run */
    submission *asked = &blocking.submitted;
    work_init(&blocking, comm);
    asked->device = NULL;
    asked->stream = NULL;
    asked->peer = given->peer;
    asked->tag = given->tag;
    asked->message = given->message;
    const signature agreed = {.kind = given->kind,
                              .dtype = (uint8_t)given->dtype,
                              .op = (uint8_t)given->op,
                              .flags = given->varied ? SIGNATURE_VARIED : 0,
                              .root = given->root};
    collective_init(&asked->call, agreed, given->in, given->out);
    ddp_group *group = NULL;
    if (options) status = read_options(comm, options, work != NULL, given->function, asked, &group);
    if (status == DDP_OK) status = describe(comm, given, asked);
    if (status == DDP_OK && asked->device) status = device_check_call(comm, asked, given->function);
    if (status == DDP_OK && group) return group_add(group, asked);
    if (status == DDP_OK && asked->device)
        return device_run(comm, asked, 1, false, given->function, work);
    if (status == DDP_OK && work) return comm_run(comm, asked, given->function, work);
    if (status == DDP_OK) return comm_block_on(&blocking, given->function);

    context_give_storage(comm->context, asked->storage);
    bool is_collective = !collective_is_message(&asked->call);
    if (group) {
        group_spoil(group, status, is_collective);
    } else if (is_collective) {
        comm_refuse(comm, status_message());
    }
    return status;
}
