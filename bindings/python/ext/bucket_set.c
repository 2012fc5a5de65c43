#include "bucket_set.h"

#include "courier.h"
#include "errors.h"
#include "fork.h"
#include "gate.h"
#include "library.h"
#include "memory.h"
#include "waiting.h"

/* Takes the reference to the exception, or null. */
static void keep_first_error(bucket_set *set, PyObject *error) {
    if (!set->on_bucket && !set->reduce) {
        error_report_unraisable(error);
    } else if (!set->hook_error) {
        set->hook_error = error;
    } else {
        Py_XDECREF(error);
    }
}

static void run_hook(void *user, int32_t bucket) {
    PyGILState_STATE state;
    if (!callback_begin(&state)) return;
    bucket_set *set = user;
    PyObject *hook = Py_XNewRef(set->on_bucket);
    if (hook) Py_XDECREF(PyObject_CallFunction(hook, "i", bucket));
    keep_first_error(set, error_take());
    Py_XDECREF(hook);
    callback_end(state);
}

static ddp_status status_of(PyObject *error) {
    PyObject *attribute = PyObject_GetAttrString(error, "status");
    long status = attribute ? PyLong_AsLong(attribute) : -1;
    Py_XDECREF(attribute);
    PyErr_Clear();
    return status >= DDP_ERROR_ARGUMENT && status <= DDP_ERROR_DEVICE ? (ddp_status)status
                                                                      : DDP_ERROR_SYSTEM;
}

static ddp_status run_reduce(void *user, const ddp_region *bucket) {
    PyGILState_STATE state;
    if (!callback_begin(&state)) return DDP_ERROR_ABORTED;
    bucket_set *set = user;
    PyObject *reduce = Py_XNewRef(set->reduce);
    ddp_status status = DDP_ERROR_ABORTED; /* if the set has been closed */
    if (reduce) {
        PyObject *memory = bucket_set_memory(set, bucket);
        if (memory) Py_XDECREF(PyObject_CallFunction(reduce, "iN", bucket->bucket, memory));
        PyObject *error = error_take();
        status = error ? status_of(error) : DDP_OK;
        keep_first_error(set, error);
        Py_DECREF(reduce);
    }
    callback_end(state);
    return status;
}

bucket_set *bucket_set_new(communicator *comm, ddp_buckets_options options, PyObject *on_bucket,
                           PyObject *reduce) {
    if (!communicator_check(comm)) return NULL;
    bucket_set *set = malloc(sizeof *set);
    if (!set) return (bucket_set *)PyErr_NoMemory();
    *set = (bucket_set){.references = 1,
                        .generation = fork_generation,
                        .place = {.device_type = options.device_type,
                                  .device_index = options.device_index,
                                  .has_device = true,
                                  .has_stream = true}};
    options.on_bucket = on_bucket ? run_hook : NULL;
    options.reduce = reduce ? run_reduce : NULL;
    options.on_bucket_user = options.reduce_user = set;
    if (!error_check(lib.ddp_buckets_create(comm->handle, &options, &set->handle))) {
        free(set);
        return NULL;
    }
    set->on_bucket = Py_XNewRef(on_bucket);
    set->reduce = Py_XNewRef(reduce);
    return set;
}

static void drop(array *held) {
    if (held) array_release(held);
    free(held);
}

static void destroy(void *argument) {
    bucket_set *set = argument;
    if (set->generation == fork_generation) {
        waiting call;
        waiting_begin(&call);
        call.defers_signals = true;
        lib.ddp_buckets_destroy(set->handle);
        waiting_end(&call, DDP_OK);
    }
    while (set->registered) {
        registered_array *first = set->registered;
        set->registered = first->next;
        array_release(&first->held);
        free(first);
    }
    for (int32_t i = 0; set->watched && i < set->tensor_count; i++) drop(set->watched[i]);
    free((void *)set->watched);
    free(set->regions);
    Py_XDECREF(set->scaler);
    free(set);
}

void bucket_set_release(void *argument) {
    bucket_set *set = argument;
    if (--set->references == 0) courier_run_outside_callbacks(destroy, set);
}

bool bucket_set_read_regions(bucket_set *set) {
    int32_t tensors = set->tensor_count;
    set->bucket_count = lib.ddp_buckets_count(set->handle);
    ddp_region *regions = calloc((size_t)tensors + (size_t)set->bucket_count + 1, sizeof *regions);
    if (!regions) return PyErr_NoMemory() != NULL;
    for (int32_t i = 0; i < tensors + set->bucket_count; i++) {
        regions[i].struct_size = sizeof *regions;
        ddp_status status = i < tensors
                                ? lib.ddp_buckets_gradient(set->handle, i, &regions[i])
                                : lib.ddp_buckets_bucket(set->handle, i - tensors, &regions[i]);
        regions[i].stream = NULL;
        if (error_check(status)) continue;
        free(regions);
        return false;
    }
    set->regions = regions;
    return true;
}

bool bucket_set_watch(bucket_set *set, int32_t index, array *held) {
    if (!set->watched)
        set->watched = (array **)calloc((size_t)set->tensor_count + 1, sizeof(array *));
    if (!set->watched) {
        drop(held);
        return PyErr_NoMemory() != NULL;
    }
    bool ok = error_check(lib.ddp_buckets_watch(set->handle, index, held ? held->data : NULL,
                                                held ? held->bytes : 0));
    array *unused = held;
    if (ok) {
        unused = set->watched[index];
        set->watched[index] = held;
    }
    drop(unused);
    return ok;
}

PyObject *bucket_set_memory(bucket_set *set, const ddp_region *region) {
    set->references++;
    memory_extent extent = {.data = region->data,
                            .bytes = region->count * lib.ddp_dtype_size(region->dtype),
                            .dtype = region->dtype,
                            .device_type = set->place.device_type,
                            .device_index = set->place.device_index,
                            .stream = region->stream};
    return memory_new(extent, bucket_set_release, set);
}
