/* What cgo cannot say in Go: callbacks, and integers that the header takes as pointers.
 *
 * Go memory is passed as char *. For a void *, cgo would search the whole object around a slice
 * for pointers, and panic if the slice is an array in a struct that has some. */
#ifndef DDP_GO_BRIDGE_H
#define DDP_GO_BRIDGE_H

#include <ddp_abi.h>
#include <stdbool.h>
#include <stdlib.h>

enum {
    BRIDGE_ALLREDUCE = 1,
    BRIDGE_BROADCAST,
    BRIDGE_ALLGATHER,
    BRIDGE_REDUCE,
    BRIDGE_REDUCE_SCATTER,
    BRIDGE_GATHER,
    BRIDGE_SCATTER,
    BRIDGE_ALLTOALL,
    BRIDGE_BARRIER,
    BRIDGE_ALLGATHERV,
    BRIDGE_REDUCE_SCATTERV,
    BRIDGE_GATHERV,
    BRIDGE_SCATTERV,
    BRIDGE_ALLTOALLV,
    BRIDGE_SEND,
    BRIDGE_RECV
};

/* A collective or a message. It has no pointers, so that cgo need not check it. */
typedef struct {
    int32_t kind;
    ddp_dtype dtype;
    ddp_op op;
    int32_t peer, tag;
    ddp_device_type device_type;
    int32_t device_index;
    uintptr_t stream;
    size_t in_count, out_count;
    double timeout_seconds;
} bridge_call;

/* `blocks` is null, or four arrays with an entry for each rank: the counts and the offsets of `in`,
 * then those of `out`. A waiter of 0 leaves the thread's own in place. */
ddp_status bridge_submit(bridge_call call, uintptr_t waiter, ddp_comm *comm, const char *in,
                         char *out, const size_t *blocks, const char *label, ddp_message *message,
                         ddp_group *group, ddp_work **work);

/* Names the waiter that may interrupt this thread's calls, and returns the one before. */
uintptr_t bridge_swap_waiter(uintptr_t waiter);

/* `store`, `owner` and `work_owner` are values of cgo.Handle. */
ddp_status bridge_comm_create(ddp_comm_options options, uintptr_t store, ddp_comm **comm);
ddp_status bridge_buckets_create(ddp_comm *comm, ddp_buckets_options options, uintptr_t owner,
                                 bool has_hook, bool has_reduce, ddp_buckets **buckets);
ddp_status bridge_work_on_complete(ddp_work *work, uintptr_t work_owner);
void bridge_set_log(bool is_on);

ddp_status bridge_work_wait_on_stream(ddp_work *work, uintptr_t stream);
ddp_status bridge_buckets_set_stream(ddp_buckets *buckets, uintptr_t stream);
ddp_status bridge_buckets_watch(ddp_buckets *buckets, int32_t index, const char *parameter,
                                size_t bytes);
void bridge_set_stream(ddp_call_options *options, uintptr_t stream);

#endif
