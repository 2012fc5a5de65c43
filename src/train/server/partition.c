#include "train/server/partition.h"

#include <errno.h>
#include <stdlib.h>

/* Deals out a bucket's cache lines, stripe by stripe. */
typedef struct dealer {
    const int64_t *weights;
    int32_t server_count;
    size_t total_weight;
    size_t longest_stripe;
    size_t lines_left; /* of the bucket, beyond this stripe */
    int32_t stripe;
    size_t stripe_lines;
    int32_t server;
    size_t weight_so_far; /* up to and with that server */
    size_t dealt, due;    /* of the stripe: so far, and when that server has had its share */
} dealer;

static void turn_to_next_server(dealer *self) {
    if (++self->server == self->server_count) {
        self->stripe++;
        self->stripe_lines = size_min(self->lines_left, self->longest_stripe);
        self->lines_left -= self->stripe_lines;
        self->server = 0;
        self->weight_so_far = self->dealt = 0;
    }
    self->weight_so_far += (size_t)self->weights[self->server];
    /* What does not divide evenly goes to another server in each stripe. */
    size_t rounding = (size_t)self->stripe % self->total_weight;
    self->due = (self->stripe_lines * self->weight_so_far + rounding) / self->total_weight;
}

static bool append(partition *self, slice next) {
    if (self->count == self->capacity) {
        if (self->capacity > INT32_MAX / 2) return false;
        size_t capacity = size_max(64, 2 * (size_t)self->capacity);
        slice *grown = realloc(self->slices, capacity * sizeof *grown);
        if (!grown) return false;
        self->slices = grown;
        self->capacity = (int32_t)capacity;
    }
    next.slot = self->first_of_server[next.server + 1]++;
    self->slices[self->count++] = next;
    return true;
}

/* `next` says where the range starts, and what it is part of. */
static bool cut(partition *self, dealer *turn, slice next, size_t bytes) {
    while (bytes > 0) {
        while (turn->dealt == turn->due) turn_to_next_server(turn);
        size_t taken =
            size_min(bytes, size_min((turn->due - turn->dealt) * CACHE_LINE, SLICE_BYTES));
        next.plan.bytes = (uint32_t)taken;
        next.stripe = turn->stripe;
        next.server = turn->server;
        if (!append(self, next)) return false;
        turn->dealt += size_divide_up(taken, CACHE_LINE);
        next.offset += taken;
        bytes -= taken;
    }
    return true;
}

static bool cut_bucket(partition *self, dealer *turn, const bucket *whole, bool by_tensor) {
    const ddp_buckets *set = whole->set;
    slice next = {
        .plan.dtype = whole->dtype, .offset = whole->offset, .bucket = bucket_index(whole)};
    turn->lines_left = whole->bytes / CACHE_LINE;
    if (!by_tensor) return cut(self, turn, next, whole->bytes);
    for (int32_t i = whole->first_tensor; i >= 0; i = set->tensors[i].next_in_bucket) {
        next.plan.tensor = i;
        next.offset = set->tensors[i].offset;
        if (!cut(self, turn, next, tensor_bytes(&set->tensors[i]))) return false;
    }
    return true;
}

static bool index_by_server(partition *self, int32_t server_count) {
    self->by_server = calloc((size_t)self->count + 1, sizeof *self->by_server);
    if (!self->by_server) return false;
    for (int32_t i = 0; i < server_count; i++)
        self->first_of_server[i + 1] += self->first_of_server[i];
    for (int32_t i = 0; i < self->count; i++)
        self->by_server[self->first_of_server[self->slices[i].server] + self->slices[i].slot] = i;
    return true;
}

ddp_status partition_plan(partition *self, const ddp_buckets *set, const int64_t *weights,
                          int32_t server_count, bool keeps_tensors_apart) {
    dealer turn = {
        .weights = weights, .server_count = server_count, .stripe = -1, .server = server_count - 1};
    size_t heaviest = 1;
    for (int32_t i = 0; i < server_count; i++) {
        turn.total_weight += (size_t)weights[i];
        heaviest = size_max(heaviest, (size_t)weights[i]);
    }
    turn.total_weight = size_max(turn.total_weight, heaviest);
    turn.longest_stripe = SLICE_BYTES / CACHE_LINE * turn.total_weight / heaviest;
    *self = (partition){.first_of_bucket = calloc((size_t)set->bucket_count + 1, sizeof(int32_t)),
                        .first_of_server = calloc((size_t)server_count + 1, sizeof(int32_t)),
                        .stripe_bytes = turn.longest_stripe * CACHE_LINE};
    bool has_room = self->first_of_bucket && self->first_of_server;
    for (int32_t i = 0; has_room && i < set->bucket_count; i++) {
        has_room = cut_bucket(self, &turn, &set->buckets[i], keeps_tensors_apart);
        self->first_of_bucket[i + 1] = self->count;
    }
    if (has_room && index_by_server(self, server_count)) return DDP_OK;
    return status_fail_errno(ENOMEM, "Cannot share the buckets among the servers");
}

void partition_free(partition *self) {
    free(self->slices);
    free(self->first_of_bucket);
    free(self->by_server);
    free(self->first_of_server);
    *self = (partition){0};
}
