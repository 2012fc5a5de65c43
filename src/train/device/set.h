/* What a bucket set on a device has beyond one on the host. The ranks' hosts agree on each bucket
 * before its kernels are launched, and no host waits for its device. Each rank then has the whole
 * result, and takes its statistics itself. */
#ifndef DDP_TRAIN_DEVICE_SET_H
#define DDP_TRAIN_DEVICE_SET_H

#include "comm/device/launch.h"
#include "kernels/cuda/passes.h"
#include "train/device/samples.h"

/* In the device's memory. */
typedef struct device_figures {
    ddp_device_statistics current; /* the result's, as clipping has left them */
    ddp_device_statistics result;  /* once it has been clipped */
    ddp_device_statistics search;  /* for the first tensor that is not finite */
    float loss_scale;
    ddp_device_statistics by_bucket[];
} device_figures;

/* Pinned. */
typedef struct host_figures {
    ddp_device_statistics read;
    sample_slot samples[SAMPLE_DELAY];
} host_figures;

typedef struct device_bucket {
    gpu_event *closed;                         /* follows its last gradient in the set's stream */
    size_t first_registered, registered_count; /* in the set's packs and unpacks */
    bool is_partial;                           /* in this step: finish has closed it */
    ddp_work agreement; /* on the moment of its launch; or if staged, the sum itself */
    int64_t tallies[2];
} device_bucket;

struct device_set {
    gpu *gpu;
    gpu_stream stream; /* the caller's */

    /* From commit on: */
    attachment *attachment;
    nccl_memory memory; /* the buckets, then `wire` */
    char *wire;         /* compressed buckets, at half of their offsets; or NULL */
    char *residuals;    /* or NULL */
    char *mirror;       /* pinned, for one bucket, if they are staged */
    device_figures *figures;
    host_figures *on_host;
    gpu_workspace *workspace;
    gpu_event *switched, *finished;
    device_bucket *buckets;
    gpu_segment *packs, *unpacks; /* of the registered tensors, bucket by bucket */
    gpu_segment *scratch;         /* one for each tensor */
    uint64_t tally_at_end;        /* of the last step */

    /* In a step: */
    float loss_scale;          /* in the figures; 0 if only the device knows it */
    int32_t weighed, launched; /* prefixes of the launch order */
    bool is_clipped;
    bool is_ending; /* finish has the device's turn; under the context's lock */
};

/* set.c */
ddp_status device_set_create(ddp_buckets *set);
ddp_status device_set_allocate(ddp_buckets *set, size_t bytes);
void device_set_free_storage(ddp_buckets *set);
ddp_status device_set_check_memory(const ddp_buckets *set, const void *data, size_t bytes,
                                   const char *function, const char *argument);
ddp_status device_set_use_stream(ddp_buckets *set, gpu_stream stream, const char *function);

/* Runs a function with the device entered. A failure poisons the communicator. */
void device_set_run(ddp_buckets *set, ddp_status (*run)(void *subject), void *subject,
                    const char *function);

/* A flight that the set's destruction, and a step that fails, wait for. */
ddp_status device_set_start_flight(ddp_buckets *set, const collective *purpose, flight **started);
void device_set_send_off(flight *started, gpu_stream stream);

/* step.c */
ddp_status device_step_begin(ddp_buckets *set, step_terms *terms, const ddp_scaler *scaler,
                             const char *function);
ddp_status device_step_store_loss_scale(device_set *self, double number, gpu_stream stream);
/* Closes the buckets that are left, and takes the turn. A failure poisons the communicator. */
void device_step_prepare_end(ddp_buckets *set, const char *function);
void device_step_end_turn(ddp_buckets *set);
/* Has the step's last exchange launch what is left, and order the set's stream after it all. */
void device_step_follow_summary(ddp_work *share_summary);

/* bucket.c */
void device_bucket_close(bucket *filled, const char *caller);
/* For a bucket whose gate has just been submitted. */
void device_bucket_follow_gate_locked(bucket *next, const char *what);
/* With the turn, and the device entered: those that are weighed and not launched. */
ddp_status device_buckets_launch(ddp_buckets *set);
/* Runs the user's reduction. */
ddp_status device_bucket_substitute(bucket *whole);

/* outcome.c: the first two wait for the set's stream. */
ddp_status device_outcome_read_result(ddp_buckets *set, const char *function,
                                      ddp_step_result *result);
ddp_status device_outcome_read_statistics(ddp_buckets *set, const char *function,
                                          ddp_statistics *statistics);
ddp_status device_outcome_clip(ddp_buckets *set, ddp_clip kind, double limit,
                               const ddp_statistics *given);

static inline device_bucket *device_bucket_of(const bucket *whole) {
    return &whole->set->device->buckets[bucket_index(whole)];
}

static inline gpu_segment segment_in_place(void *data, size_t count, ddp_dtype dtype) {
    return (gpu_segment){data, data, count, dtype, dtype};
}

/* What a pass needs to leave the statistics of a bucket. */
static inline gpu_pass device_bucket_measure(const bucket *whole) {
    const device_set *self = whole->set->device;
    return (gpu_pass){.op = TRANSFORM_MEASURE,
                      .operand = 1,
                      .statistics = &self->figures->by_bucket[bucket_index(whole)],
                      .statistics_divisor =
                          whole->dtype == DDP_FLOAT16 ? &self->figures->loss_scale : NULL,
                      .workspace = self->workspace};
}

#endif
