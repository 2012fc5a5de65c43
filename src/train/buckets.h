/* A set of gradient buckets. Arguments are checked for null and range by the caller; the order of
 * calls is checked here. */
#ifndef DDP_TRAIN_BUCKETS_H
#define DDP_TRAIN_BUCKETS_H

#include "comm/types.h"
#include "kernels/optimizer.h"
#include "train/tensors.h"

typedef struct device_set device_set;
typedef struct strategy_functions strategy_functions;

/* Whose state a tensor's moments are. */
typedef enum { MOMENTS_UNCLAIMED, MOMENTS_OF_SGD, MOMENTS_OF_ADAM } moment_kind;

typedef struct gradient {
    char *name;
    size_t count;
    ddp_dtype dtype;
    void *registered;      /* the caller's own memory, or NULL */
    const void *parameter; /* that the gradient belongs to, if it is watched */
    size_t parameter_bytes;
    int32_t bucket;
    int32_t next_in_bucket; /* -1 after the last */
    size_t offset;          /* in the set's memory */
    int32_t group;          /* in the running update; -1 if that leaves it alone */
    moment_kind moments;
} gradient;

typedef struct bucket {
    ddp_buckets *set;
    ddp_dtype dtype;
    size_t offset, bytes;
    int32_t first_tensor, tensor_count;

    /* In a step: */
    int32_t missing; /* tensors that are not ready; on a device, and the event that follows them */
    fused_pass fused;
    ddp_work reduction;
    callback hook;
    int32_t gate; /* what the ranks exchange ahead of a device's or a user's reduction */
} bucket;

/* What a rank gives to begin. The ranks exchange it as bytes. */
typedef struct step_terms {
    double weight, multiplier;
    double loss_scale; /* 0 if it lies on a device */
    uint64_t sample;   /* the hash of a part of a parameter, or 0 */
} step_terms;

/* What a rank found in its share of the buckets. The ranks exchange it as bytes. */
typedef struct step_summary {
    double sum_of_squares, max_abs;
    int16_t not_finite, has_cancelled;
    int32_t requests_stop;
    int32_t first_not_finite;        /* of its own gradients, in a step that is traced; or -1 */
    int32_t first_not_finite_result; /* in its share, if it has only that; or -1 */
} step_summary;

typedef enum { STEP_NONE, STEP_OPEN, STEP_ENDING, STEP_ENDED } step_state;

/* Of a call on a committed set. The last is a step's result that no update has used yet. */
typedef enum { NEEDS_OPEN_STEP, NEEDS_NO_STEP, NEEDS_UNSPENT_RESULT } step_need;

/* Guarded by the context's lock, except what only the operations of the running step touch. */
typedef struct step {
    step_state state;
    uint64_t number;
    step_terms terms;
    bool has_cancelled;
    int32_t launched;     /* a prefix of launch_order */
    int32_t filled;       /* buckets whose tensors have all become ready */
    int unfinished_parts; /* operations, hooks, and the finish that has yet to be called */
    ddp_work *outcome;
    int flights;           /* on the set's device, which a step that fails has to wait for */
    uint64_t sampled_step; /* whose parameter the terms' sample is of */
    bool is_traced; /* the last result was not finite, so gradients are looked at as they come */
    int32_t first_not_finite;

    /* The ranks take the maximum: a flag for each tensor that is ready, then for each bucket its
     * place in the order in which they filled. */
    int32_t *votes;
    int32_t *launch_order;
    int32_t *sort_scratch;
    step_terms *all_terms; /* by rank, as are the next three */
    double *multipliers;
    double *half_multipliers; /* for float16, which stays scaled */
    step_summary *all_summaries;
    double loss_scale;    /* of the ranks that count, */
    bool is_scale_shared; /* unless there are none, or only their devices know it */
    compression compression;
    step_summary summary;
    int32_t cancelled_by; /* or -1 */
    int32_t *unused;
    ddp_step_result result;
    bool has_result;
    ddp_statistics statistics; /* the result's, as clipping has left them; names come on demand */

    ddp_work share_terms, share_votes, share_summary, keep_order;
} step;

/* The thread that runs a user's reduction. Guarded by the context's lock. */
typedef struct substitute {
    pthread_t thread;
    pthread_cond_t needed;
    bool is_running, is_stopping;
    int32_t released, done; /* prefixes of the launch order */
} substitute;

/* Error feedback. A step reads `kept` and writes `next`, and they swap if it is to be applied. As
 * bfloat16 the two take the room of one copy of the gradients. */
typedef struct residuals {
    char *memory; /* or NULL; an element lies at half of its gradient's offset */
    size_t bytes;
    char *kept, *next;
} residuals;

/* What follows a step in a set that holds parameters. */
typedef struct update {
    gradient_treatment treatment; /* the clipping, which the update's own pass applies */
    uint64_t clipping_hash;       /* of all that was asked in this step, applied or not */
    bool is_spent;                /* the step's update has been launched */
    ddp_optimizer *groups;
    size_t group_count, group_capacity;
    ddp_work agreement; /* on the hash of all that */
    uint64_t own_hash, *all_hashes;
} update;

struct ddp_buckets {
    ddp_comm *comm;
    ddp_buckets_options options;
    const strategy_functions *strategy;
    const kernel_set *kernels;
    gradient *tensors;
    int32_t tensor_count, tensor_capacity;

    /* From commit on: */
    bool is_committed;
    uint64_t id;
    bucket *buckets;
    int32_t bucket_count;
    char *data;
    arena_block *memory; /* on the host; else NULL */
    device_set *device;  /* on a device; else NULL */
    queue queue;
    step step;
    substitute substitute;
    residuals residuals;
    void *strategy_state;
    char *parameters;              /* if the strategy holds them; else NULL */
    arena_block *parameter_memory; /* apart from the buckets', which other ranks may write */
    update update;
};

/* Its steps are each rank's own, and take no place in the communicator's order. */
static inline bool buckets_are_asynchronous(const ddp_buckets *set) {
    return set->options.staleness != 0;
}

/* By rank, once the step's terms are known. */
static inline const double *step_multipliers(const ddp_buckets *set, ddp_dtype dtype) {
    return dtype == DDP_FLOAT16 ? set->step.half_multipliers : set->step.multipliers;
}

/* What the step's result is still multiplied by. */
static inline double step_remaining_scale(const ddp_buckets *set, ddp_dtype dtype) {
    return dtype == DDP_FLOAT16 ? set->step.loss_scale : 1;
}

static inline char *parameter_data(const ddp_buckets *set, const gradient *tensor) {
    return set->parameters + tensor->offset;
}

static inline bucket *bucket_of_reduction(ddp_work *reduction) {
    return (bucket *)((char *)reduction - offsetof(bucket, reduction));
}

static inline char *tensor_data(const ddp_buckets *set, const gradient *tensor) {
    return set->data + tensor->offset;
}

static inline size_t tensor_bytes(const gradient *tensor) {
    return tensor->count * dtype_size(tensor->dtype);
}

static inline size_t bucket_count_of(const bucket *whole) {
    return whole->bytes / dtype_size(whole->dtype);
}

static inline int32_t bucket_index(const bucket *whole) {
    return (int32_t)(whole - whole->set->buckets);
}

static inline ddp_region bucket_region(const bucket *whole) {
    return (ddp_region){.struct_size = sizeof(ddp_region),
                        .data = whole->set->data + whole->offset,
                        .count = bucket_count_of(whole),
                        .dtype = whole->dtype,
                        .bucket = bucket_index(whole)};
}

/* `data` is where its gradient or its parameter lies. */
static inline ddp_region tensor_region(const gradient *tensor, void *data) {
    return (ddp_region){
        .data = data, .count = tensor->count, .dtype = tensor->dtype, .bucket = tensor->bucket};
}

/* A tensor as it lies in its bucket, or where its owner sees the result. */
static inline ddp_tensor tensor_view(const ddp_buckets *set, const gradient *tensor,
                                     bool of_owner) {
    return (ddp_tensor){.name = tensor->name,
                        .count = tensor->count,
                        .dtype = tensor->dtype,
                        .data = of_owner && tensor->registered ? tensor->registered
                                                               : tensor_data(set, tensor)};
}

static inline signature gather_of(size_t bytes) {
    return (signature){.kind = COLLECTIVE_ALLGATHER, .dtype = DDP_UINT8, .count = bytes};
}

/* buckets.c */
ddp_status buckets_create(ddp_comm *comm, const ddp_buckets_options *options,
                          ddp_buckets **created);
void buckets_destroy(ddp_buckets *set);
ddp_status buckets_declare(ddp_buckets *set, const ddp_tensor *tensor, int32_t *index);
ddp_status buckets_commit(ddp_buckets *set);
/* For a call of a step that is refused: takes its place in the order, if it has one. */
void buckets_refuse(ddp_buckets *set);

/* layout.c: a pure function of the declaration. Makes set->buckets. */
ddp_status layout_plan(ddp_buckets *set, size_t *total_bytes);

/* agreement.c: collective. Fails unless all ranks declared the same; connects the channel. */
ddp_status agreement_reach(ddp_buckets *set, channel *own_end, channel_address address);

/* step.c */
ddp_status step_allocate(ddp_buckets *set);
void step_free(step *self);
void step_abandon_locked(ddp_buckets *set);
/* Gives the communicator's failure, or DDP_ERROR_STATE if the call is out of order. */
ddp_status step_require(const ddp_buckets *set, step_need need, const char *function);
/* `scaler` is NULL, or on a device as the set is: its scale takes the place of the terms'. */
ddp_status step_begin(ddp_buckets *set, step_terms terms, const ddp_scaler *scaler,
                      const char *function);
ddp_status step_ready(ddp_buckets *set, int32_t index);
ddp_status step_end(ddp_buckets *set, bool cancels, const char *function, ddp_work **handle);
ddp_status step_get_result(ddp_buckets *set, const char *function, ddp_step_result *result);
void step_end_part_locked(ddp_buckets *set);
void step_end_flight_locked(ddp_buckets *set);

/* step_launch.c */
/* Makes one of the step's operations, which the caller then submits to the set's queue. */
void step_prepare_locked(ddp_buckets *set, ddp_work *work, const char *what, signature agreed,
                         const void *in, void *out);
/* Likewise the exchange that tells every rank whether all will reduce the bucket, or one has
 * cancelled. */
void step_prepare_gate_locked(bucket *next, ddp_work *gate, const char *what);
/* The next bucket in the launch order. */
void step_launch_next_locked(ddp_buckets *set);
/* The buckets that are left, and the exchanges that end the step. */
void step_launch_rest_locked(ddp_buckets *set, bool cancels, ddp_work *outcome);
/* Runs the hook, if there is one and a result, and ends a part. */
void step_end_bucket_locked(bucket *reduced, bool has_result);
void step_copy_back_registered(const bucket *reduced);
void step_end_substitution_locked(bucket *reduced, bool has_result);

/* substitute.c. Start and stop do nothing for a set without a user's reduction. */
ddp_status substitute_start(ddp_buckets *set);
void substitute_stop(ddp_buckets *set);
void substitute_release_locked(ddp_work *gate, ddp_status status);

/* residuals.c */
ddp_status residuals_allocate(ddp_buckets *set, size_t gradient_bytes);
void residuals_free(residuals *self);
void residuals_keep_next(residuals *self);
ddp_region residuals_region(const ddp_buckets *set, const gradient *tensor);

/* outcome.c: what is done with a step's result. */
ddp_status outcome_result(ddp_buckets *set, bool waits, const char *function,
                          ddp_step_result *result);
ddp_status outcome_statistics(ddp_buckets *set, const char *function, ddp_statistics *statistics);
ddp_status outcome_clip(ddp_buckets *set, ddp_clip kind, double limit, const ddp_statistics *given);

/* arithmetic.c: each runs when an exchange of the step has succeeded, with no lock held. */
void arithmetic_weigh(ddp_work *share_terms);
void arithmetic_summarise(ddp_work *share_votes);
void arithmetic_conclude(ddp_work *share_summary);

#endif
