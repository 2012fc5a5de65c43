/* Which server has which slice of a set: a pure function of the layout and the servers' weights.
 *
 * A bucket is cut into stripes, and each stripe among all servers by weight. So whoever sends the
 * slices in order loads every link in the right proportion at every moment. */
#ifndef DDP_TRAIN_SERVER_PARTITION_H
#define DDP_TRAIN_SERVER_PARTITION_H

#include "train/buckets.h"
#include "train/server/protocol.h"

typedef struct slice {
    slice_plan plan;
    size_t offset; /* in the set's memory */
    int32_t bucket;
    int32_t stripe; /* counted over all buckets */
    int32_t server;
    int32_t slot; /* its index at that server */
} slice;

typedef struct partition {
    slice *slices; /* by bucket, in the order of sending */
    int32_t count, capacity;
    int32_t *first_of_bucket; /* and one more, for the end */
    int32_t *by_server;       /* the slices' indices, by server and then by slot */
    int32_t *first_of_server; /* in by_server; and one more */
    size_t stripe_bytes;
} partition;

/* With `keeps_tensors_apart`, no slice spans two tensors or their padding. Some weight is above 0.
 * Free the partition whatever the outcome. */
ddp_status partition_plan(partition *self, const ddp_buckets *set, const int64_t *weights,
                          int32_t server_count, bool keeps_tensors_apart);
void partition_free(partition *self);

/* Where a slice of one tensor starts in that tensor's arrays of state. */
static inline size_t slice_state_offset(const slice *part, const ddp_buckets *set) {
    size_t bytes = part->offset - set->tensors[part->plan.tensor].offset;
    return state_dtype(part->plan.dtype) == part->plan.dtype ? bytes : 2 * bytes;
}

static inline int32_t partition_count_at(const partition *self, int32_t server) {
    return self->first_of_server[server + 1] - self->first_of_server[server];
}

static inline int32_t partition_index_at(const partition *self, int32_t server, int64_t slot) {
    return self->by_server[self->first_of_server[server] + slot];
}

/* NULL if the server has no such slot. */
static inline const slice *partition_find(const partition *self, int32_t server, int64_t slot) {
    if (slot < 0 || slot >= partition_count_at(self, server)) return NULL;
    return &self->slices[partition_index_at(self, server, slot)];
}

#endif
