/* A libddp.Buckets, for the files that define its methods. */
#ifndef DDP_PYTHON_BUCKETS_OBJECT_H
#define DDP_PYTHON_BUCKETS_OBJECT_H

#include "bucket_set.h"
#include "waiting.h"

/* The GIL guards every field. */
typedef struct buckets {
    PyObject base;
    bucket_set *set; /* null once closed */
    communicator *comm;
    int calls;        /* threads that use the handle with the GIL released */
    bool exclusive;   /* that is one thread, in a function other than ready */
    bool in_step;     /* between begin and finish or cancel */
    ddp_work *ending; /* of an asynchronous finish, cancel or update, until that concludes */
    PyObject *weak_references;
} buckets;

typedef enum sharing { SHARED, EXCLUSIVE } sharing;

/* One call into the library. It holds the set, which another thread may close meanwhile. */
typedef struct set_call {
    bucket_set *set;
    waiting wait;
} set_call;

bool buckets_check_open(const buckets *self);
bool buckets_check_callable(const buckets *self, sharing mode);

/* Releases the GIL if it succeeds. */
bool buckets_call_begin(buckets *self, sharing mode, set_call *call);
bool buckets_call_end(buckets *self, set_call *call, ddp_status status);

/* The region of the tensor that `argument` counts to, valid until Python code next runs. */
const ddp_region *buckets_find_tensor(buckets *self, PyObject *argument, int32_t *index);

/* Submits a collective of the set, with the GIL released. */
typedef ddp_status (*set_submit_fn)(ddp_buckets *handle, const void *arguments, ddp_work **work);

/* Returns the Work. */
PyObject *buckets_submit_async(buckets *self, set_submit_fn submit, const void *arguments);

#endif
