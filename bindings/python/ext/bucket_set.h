/* A ddp_buckets handle with all that must live as long as it does. It is shared by a Buckets
 * object and its Memory objects, so gradients stay valid after close(). */
#ifndef DDP_PYTHON_BUCKET_SET_H
#define DDP_PYTHON_BUCKET_SET_H

#include "array.h"
#include "communicator.h"

typedef struct registered_array {
    struct registered_array *next;
    array held;
} registered_array;

/* The GIL guards every field. */
typedef struct bucket_set {
    ddp_buckets *handle;
    size_t references;
    unsigned generation;
    placement place;
    PyObject *scaler; /* the capsule of the last step's, or null */
    PyObject *on_bucket;
    PyObject *reduce;
    PyObject *hook_error; /* the first that either raised in this step */
    registered_array *registered;
    array **watched; /* for each tensor, or null; made by the first watch */
    int32_t tensor_count;
    int32_t bucket_count;
    /* Tensors, then buckets; null until commit. Hooks read it while another thread is in finish. */
    ddp_region *regions;
} bucket_set;

/* Has one reference. It adds the hooks, which may be null, to the options. */
bucket_set *bucket_set_new(communicator *comm, ddp_buckets_options options, PyObject *on_bucket,
                           PyObject *reduce);

/* Drops a reference to a bucket_set. */
void bucket_set_release(void *argument);

/* Follows a successful commit. */
bool bucket_set_read_regions(bucket_set *set);

/* Keeps `held`, which is from malloc or null, in place of what the tensor had. Takes it always. */
bool bucket_set_watch(bucket_set *set, int32_t index, array *held);

PyObject *bucket_set_memory(bucket_set *set, const ddp_region *region);

#endif
