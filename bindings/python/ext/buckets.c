#include "buckets.h"

#include <structmember.h>

#include "arguments.h"
#include "buckets_object.h"
#include "courier.h"
#include "errors.h"
#include "fork.h"
#include "held_parameters.h"
#include "library.h"
#include "outcome.h"
#include "scaler.h"
#include "server.h"
#include "work.h"

bool buckets_check_open(const buckets *self) {
    return self->set || error_fail(DDP_ERROR_STATE, "These buckets are closed. Create new ones.");
}

bool buckets_check_callable(const buckets *self, sharing mode) {
    if (!buckets_check_open(self) || !communicator_check(self->comm)) return false;
    if (self->calls == 0 || (mode == SHARED && !self->exclusive)) return true;
    return error_fail(DDP_ERROR_STATE, "Another thread is in a call on these buckets. Only ready() "
                                       "may be called from several threads at once.");
}

/* Releases the GIL if it succeeds. */
bool buckets_call_begin(buckets *self, sharing mode, set_call *call) {
    if (!buckets_check_callable(self, mode)) return false;
    call->set = self->set;
    call->set->references++;
    self->calls++;
    self->exclusive = mode == EXCLUSIVE;
    waiting_begin(&call->wait);
    return true;
}

bool buckets_call_end(buckets *self, set_call *call, ddp_status status) {
    bool ok = waiting_end(&call->wait, status);
    self->calls--;
    bucket_set_release(call->set);
    return ok;
}

static void abort_step(void *comm) {
    communicator_abort(comm, "gradient buckets were closed in mid-step");
    Py_DECREF(comm);
}

static bool step_is_unfinished(const buckets *self) {
    if (self->ending && !waiting_is_in_signal_handler()) {
        return lib.ddp_work_test(self->ending) == DDP_PENDING;
    }
    return self->in_step || self->calls > 0;
}

static int clear(buckets *self) {
    bucket_set *set = self->set;
    if (!set) return 0;
    /* Views may put off the set's destruction, but the other ranks must hear of this now. */
    bool unfinished = set->generation == fork_generation && step_is_unfinished(self);
    PyObject *hook = set->on_bucket;
    PyObject *reduce = set->reduce;
    PyObject *hook_error = set->hook_error;
    self->set = NULL;
    set->on_bucket = NULL;
    set->reduce = NULL;
    set->hook_error = NULL;
    if (unfinished) courier_run_outside_waits(abort_step, Py_NewRef(&self->comm->base));
    bucket_set_release(set);
    error_report_unraisable(hook_error);
    Py_XDECREF(hook);
    Py_XDECREF(reduce);
    return 0;
}

static int traverse(buckets *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(&self->base));
    if (!self->set) return 0;
    Py_VISIT(self->set->on_bucket);
    Py_VISIT(self->set->reduce);
    Py_VISIT(self->set->hook_error);
    return 0;
}

/* The collector runs all finalizers before it takes a cycle apart, so no hook can start on a
 * function or an object that is half cleared. */
static void finalize(buckets *self) {
    PyObject *current = error_take();
    clear(self);
    error_restore(current);
}

static void dealloc(buckets *self) {
    PyObject_GC_UnTrack(self);
    if (self->weak_references) PyObject_ClearWeakRefs(&self->base);
    finalize(self);
    Py_XDECREF((PyObject *)self->comm);
    object_free(self);
}

static bool read_reduce_comm(PyObject *argument, ddp_comm **handle) {
    if (!argument) return true;
    if (!Py_IS_TYPE(argument, communicator_type))
        return argument_refuse(argument, "reduce_comm", "a Communicator");
    *handle = ((communicator *)argument)->handle;
    return communicator_check((communicator *)argument);
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {
        "comm",    "bucket_bytes",   "on_bucket", "compression", "error_feedback",
        "reduce",  "reduce_comm",    "device",    "strategy",    "staleness",
        "servers", "shared_servers", NULL};
    PyObject *comm = NULL;
    PyObject *bytes = Py_None;
    PyObject *on_bucket = Py_None;
    const char *compression = NULL;
    PyObject *reduce = Py_None;
    PyObject *reduce_comm = Py_None;
    PyObject *device = Py_None;
    PyObject *strategy = NULL;
    PyObject *staleness = NULL;
    PyObject *shared_servers = NULL;
    placement place = {0};
    ddp_buckets_options options = {.struct_size = sizeof options};
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O!|$OOzpOOOOOzO:Buckets", names,
                                     communicator_type, &comm, &bytes, &on_bucket, &compression,
                                     &options.error_feedback, &reduce, &reduce_comm, &device,
                                     &strategy, &staleness, &options.servers, &shared_servers) ||
        !server_read_shared(shared_servers, &options) ||
        !held_read_strategy(strategy, staleness, &options) ||
        !placement_read(&place, absent_if_none(device), NULL) ||
        !argument_size(absent_if_none(bytes), "bucket_bytes", 1, &options.bucket_bytes) ||
        !argument_callable(absent_if_none(on_bucket), "on_bucket") ||
        !argument_callable(absent_if_none(reduce), "reduce")) {
        return NULL;
    }
    options.device_type = place.device_type;
    options.device_index = place.device_index;
    /* The library says which types it takes. */
    if (compression)
        options.compression = dtype_from_name(compression) ? dtype_from_name(compression) : -1;
    buckets *self = (buckets *)object_new(type);
    if (!self) return NULL;
    self->comm = (communicator *)Py_NewRef(comm);
    if (read_reduce_comm(absent_if_none(reduce_comm), &options.reduce_comm)) {
        self->set =
            bucket_set_new(self->comm, options, absent_if_none(on_bucket), absent_if_none(reduce));
    }
    if (self->set) return &self->base;
    Py_DECREF(self);
    return NULL;
}

/* Takes `registered`, which may be null, only if it returns an index. Otherwise returns -1. */
static int32_t add_tensor(buckets *self, ddp_tensor *tensor, registered_array *registered) {
    int32_t index = -1;
    if (!buckets_check_callable(self, EXCLUSIVE)) return -1;
    bucket_set *set = self->set;
    tensor->device_type = set->place.device_type;
    if (!error_check(lib.ddp_buckets_declare(set->handle, tensor, &index))) return -1;
    set->tensor_count++;
    if (registered) {
        registered->next = set->registered;
        set->registered = registered;
    }
    return index;
}

/* Exporters run Python code, which may close the set, so its placement is copied. */
static bool hold_for_set(const buckets *self, array *held, PyObject *object, const char *name,
                         array_access access, ddp_dtype as) {
    if (!buckets_check_open(self)) return false;
    placement place = self->set->place;
    return array_hold(held, object, name, access, as, &place);
}

static PyObject *declare(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                         PyObject *keywords) {
    enum { NAME, COUNT, DTYPE };
    static const signature shape = {"declare", 3, 3, {"name", "count", "dtype"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    ddp_tensor tensor = {.struct_size = sizeof tensor};
    if (!arguments_sort(&shape, arguments, count, keywords, values) ||
        !argument_text(values[NAME], "name", &tensor.name) ||
        !argument_size(values[COUNT], "count", 0, &tensor.count) ||
        !argument_dtype(values[DTYPE], &tensor.dtype)) {
        return NULL;
    }
    int32_t index = add_tensor(self, &tensor, NULL);
    return index < 0 ? NULL : PyLong_FromLong(index);
}

static PyObject *register_array(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                                PyObject *keywords) {
    enum { NAME, ARRAY, DTYPE };
    static const signature shape = {"register", 2, 2, {"name", "array", "dtype"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    ddp_tensor tensor = {.struct_size = sizeof tensor};
    if (!arguments_sort(&shape, arguments, count, keywords, values) ||
        !argument_text(values[NAME], "name", &tensor.name) ||
        !argument_dtype(values[DTYPE], &tensor.dtype)) {
        return NULL;
    }
    registered_array *registered = calloc(1, sizeof *registered);
    if (!registered) return PyErr_NoMemory();
    array *held = &registered->held;
    if (hold_for_set(self, held, values[ARRAY], "array", ARRAY_WRITE, tensor.dtype) &&
        array_check_reducible(held, "array", DDP_SUM)) {
        tensor.data = held->data;
        tensor.count = array_count(held);
        tensor.dtype = held->dtype;
        int32_t index = add_tensor(self, &tensor, registered);
        if (index >= 0) return PyLong_FromLong(index);
    }
    array_release(held);
    free(registered);
    return NULL;
}

static PyObject *commit(buckets *self, PyObject *unused) {
    (void)unused;
    set_call call;
    if (!buckets_call_begin(self, EXCLUSIVE, &call) ||
        !buckets_call_end(self, &call, lib.ddp_buckets_commit(call.set->handle)) ||
        !buckets_check_open(self) || !bucket_set_read_regions(self->set)) {
        return NULL;
    }
    Py_RETURN_NONE;
}

static bool check_committed(const buckets *self) {
    return buckets_check_open(self) &&
           (self->set->regions ||
            error_fail(DDP_ERROR_STATE, "The buckets have no layout yet. Call commit() first."));
}

typedef enum region_kind { TENSOR, BUCKET } region_kind;

static const ddp_region *find_region(buckets *self, region_kind kind, PyObject *argument) {
    const char *name = kind == TENSOR ? "tensor" : "bucket";
    int32_t index = 0;
    if (!argument_index(argument, name, &index) || !check_committed(self)) return NULL;
    const bucket_set *set = self->set;
    int32_t count = kind == TENSOR ? set->tensor_count : set->bucket_count;
    if (index >= 0 && index < count) {
        return &set->regions[kind == TENSOR ? index : set->tensor_count + index];
    }
    error_fail(DDP_ERROR_ARGUMENT, "There is no %s %d: the set has %d, counted from 0.", name,
               index, count);
    return NULL;
}

const ddp_region *buckets_find_tensor(buckets *self, PyObject *argument, int32_t *index) {
    const ddp_region *region = find_region(self, TENSOR, argument);
    if (region) *index = (int32_t)(region - self->set->regions);
    return region;
}

static PyObject *gradient_memory(buckets *self, PyObject *index) {
    const ddp_region *region = find_region(self, TENSOR, index);
    return region ? bucket_set_memory(self->set, region) : NULL;
}

static PyObject *bucket_memory(buckets *self, PyObject *index) {
    const ddp_region *region = find_region(self, BUCKET, index);
    return region ? bucket_set_memory(self->set, region) : NULL;
}

static PyObject *bucket_of(buckets *self, PyObject *index) {
    const ddp_region *region = find_region(self, TENSOR, index);
    return region ? PyLong_FromLong(region->bucket) : NULL;
}

static PyObject *get_bucket_count(buckets *self, void *unused) {
    (void)unused;
    return check_committed(self) ? PyLong_FromLong(self->set->bucket_count) : NULL;
}

static PyObject *watch(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords) {
    static const signature shape = {"watch", 2, 2, {"index", "parameter"}};
    PyObject *values[2] = {0};
    int32_t index = 0;
    if (!arguments_sort(&shape, arguments, count, keywords, values) ||
        !argument_index(values[0], "index", &index)) {
        return NULL;
    }
    array *held = values[1] == Py_None ? NULL : calloc(1, sizeof *held);
    if (values[1] != Py_None && !held) return PyErr_NoMemory();
    if ((!held || hold_for_set(self, held, values[1], "parameter", ARRAY_READ, DDP_UINT8)) &&
        buckets_check_callable(self, EXCLUSIVE) && check_committed(self)) {
        return bucket_set_watch(self->set, index, held) ? Py_NewRef(Py_None) : NULL;
    }
    if (held) array_release(held);
    free(held);
    return NULL;
}

static PyObject *next_watched(buckets *self, PyObject *unused) {
    (void)unused;
    if (!buckets_check_callable(self, EXCLUSIVE)) return NULL;
    int32_t index = lib.ddp_buckets_next_watched(self->set->handle);
    return index < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(index);
}

static PyObject *set_stream(buckets *self, PyObject *stream) {
    placement place = {0};
    if (!placement_read(&place, NULL, stream) || !buckets_check_callable(self, EXCLUSIVE) ||
        !error_check(lib.ddp_buckets_set_stream(self->set->handle, place.stream))) {
        return NULL;
    }
    self->set->place.stream = place.stream;
    Py_RETURN_NONE;
}

static bool begin_step(buckets *self, double weight, double multiplier, double loss_scale,
                       const ddp_scaler *scaler) {
    set_call call;
    if (!buckets_call_begin(self, EXCLUSIVE, &call)) return false;
    ddp_buckets *handle = call.set->handle;
    return buckets_call_end(
        self, &call,
        scaler ? lib.ddp_buckets_begin_with_scaler(handle, weight, multiplier, scaler)
               : lib.ddp_buckets_begin(handle, weight, multiplier, loss_scale));
}

static PyObject *begin(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords) {
    enum { WEIGHT, MULTIPLIER, LOSS_SCALE, SCALER };
    static const signature shape = {
        "begin", 0, 3, {"weight", "multiplier", "loss_scale", "scaler"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    double weight = 1;
    double loss_scale = 1;
    if (!arguments_sort(&shape, arguments, count, keywords, values) ||
        !argument_number(values[WEIGHT], "weight", &weight) ||
        !argument_number(values[LOSS_SCALE], "loss_scale", &loss_scale)) {
        return NULL;
    }
    double multiplier = weight;
    const ddp_scaler *scaler = NULL;
    PyObject *capsule = NULL;
    bool ok =
        argument_number(values[MULTIPLIER], "multiplier", &multiplier) &&
        (!values[SCALER] || !values[LOSS_SCALE] ||
         error_fail(DDP_ERROR_ARGUMENT, "begin() got a loss_scale and a scaler. Pass only one.")) &&
        scaler_hold(values[SCALER], "scaler", &capsule, &scaler) &&
        begin_step(self, weight, multiplier, loss_scale, scaler);
    if (ok) {
        self->in_step = true;
        self->ending = NULL;
    }
    if (ok && self->set) {
        PyObject *previous = self->set->scaler;
        self->set->scaler = capsule;
        capsule = previous;
    }
    Py_XDECREF(capsule);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *ready(buckets *self, PyObject *argument) {
    int32_t index = 0;
    set_call call;
    if (!argument_index(argument, "index", &index) || !buckets_call_begin(self, SHARED, &call) ||
        !buckets_call_end(self, &call, lib.ddp_buckets_ready(call.set->handle, index))) {
        return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *take_hook_error(buckets *self) {
    if (!self->set) return NULL;
    PyObject *error = self->set->hook_error;
    self->set->hook_error = NULL;
    return error;
}

static PyObject *conclude_step(const operation *op) {
    buckets *self = (buckets *)op->owner;
    if (self->ending == op->handle) self->ending = NULL;
    return take_hook_error(self);
}

PyObject *buckets_submit_async(buckets *self, set_submit_fn submit, const void *arguments) {
    operation *op = NULL;
    PyObject *work = work_new(&self->base, &op);
    if (!work) return NULL;
    set_call call;
    if (!buckets_call_begin(self, EXCLUSIVE, &call) ||
        !buckets_call_end(self, &call, submit(call.set->handle, arguments, &op->handle))) {
        Py_DECREF(work);
        return NULL;
    }
    self->in_step = false;
    self->ending = op->handle;
    op->conclude = conclude_step;
    /* A hook's error belongs to this step, even if nobody looks before the next one. */
    work_conclude_promptly(work);
    return work;
}

typedef ddp_status (*step_end_fn)(ddp_buckets *handle, ddp_work **work);

static ddp_status submit_end(ddp_buckets *handle, const void *end, ddp_work **work) {
    return (*(const step_end_fn *)end)(handle, work);
}

static PyObject *end_step_blocking(buckets *self, step_end_fn end) {
    set_call call;
    if (!buckets_call_begin(self, EXCLUSIVE, &call)) return NULL;
    ddp_status status = end(call.set->handle, NULL);
    buckets_call_end(self, &call, status);
    if (status == DDP_ERROR_STATE) return NULL;
    self->in_step = false;
    PyObject *error = error_take();
    PyObject *hook_error = take_hook_error(self);
    if (!error && !hook_error) Py_RETURN_NONE;
    if (error && hook_error) PyException_SetCause(error, hook_error);
    error_restore(error ? error : hook_error);
    return NULL;
}

static PyObject *end_step(buckets *self, const signature *shape, step_end_fn end,
                          PyObject *const *arguments, Py_ssize_t count, PyObject *keywords) {
    PyObject *argument = NULL;
    bool async_op = false;
    if (!arguments_sort(shape, arguments, count, keywords, &argument) ||
        !argument_flag(argument, &async_op)) {
        return NULL;
    }
    return async_op ? buckets_submit_async(self, submit_end, (const void *)&end)
                    : end_step_blocking(self, end);
}

static PyObject *finish(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                        PyObject *keywords) {
    static const signature shape = {"finish", 0, 0, {"async_op"}};
    return end_step(self, &shape, lib.ddp_buckets_finish, arguments, count, keywords);
}

static PyObject *cancel(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                        PyObject *keywords) {
    static const signature shape = {"cancel", 0, 0, {"async_op"}};
    return end_step(self, &shape, lib.ddp_buckets_cancel, arguments, count, keywords);
}

static PyObject *enter(buckets *self, PyObject *unused) {
    (void)unused;
    return buckets_check_open(self) ? Py_NewRef(&self->base) : NULL;
}

static PyObject *close_buckets(buckets *self, PyObject *unused) {
    (void)unused;
    clear(self);
    Py_RETURN_NONE;
}

enum { FAST = METH_FASTCALL | METH_KEYWORDS };

static PyMethodDef methods[] = {
    {"declare", AS_METHOD(declare), FAST,
     "declare($self, /, name, count, dtype)\n--\n\nAdds a gradient that lives in a bucket, and "
     "returns its index."},
    {"register", AS_METHOD(register_array), FAST,
     "register($self, /, name, array, *, dtype=None)\n--\n\nAdds a gradient that lives in array, "
     "which is copied in and out at each step, and returns its index."},
    {"commit", AS_METHOD(commit), METH_NOARGS,
     "commit($self, /)\n--\n\nChecks that all ranks declared the same, and allocates. Collective."},
    {"gradient", AS_METHOD(gradient_memory), METH_O,
     "gradient($self, index, /)\n--\n\nA gradient's place in its bucket."},
    {"bucket", AS_METHOD(bucket_memory), METH_O,
     "bucket($self, bucket, /)\n--\n\nA whole bucket, with the zeros that pad its tensors."},
    {"bucket_of", AS_METHOD(bucket_of), METH_O,
     "bucket_of($self, index, /)\n--\n\nThe bucket that holds a gradient."},
    {"watch", AS_METHOD(watch), FAST,
     "watch($self, /, index, parameter)\n--\n\nHas the steps compare samples of a gradient's "
     "parameter between the ranks. None ends that."},
    {"next_watched", AS_METHOD(next_watched), METH_NOARGS,
     "next_watched($self, /)\n--\n\nThe only gradient whose parameter the next begin() may read, "
     "or None."},
    {"set_stream", AS_METHOD(set_stream), METH_O,
     "set_stream($self, stream, /)\n--\n\nThe CUDA stream in which gradients become ready and "
     "results arrive; at first the default one."},
    {"begin", AS_METHOD(begin), FAST,
     "begin($self, /, weight=1.0, multiplier=None, loss_scale=1.0, *, scaler=None)\n--\n\nOpens a "
     "step whose "
     "result is sum(multiplier * gradient) / (loss_scale * sum(weight)) over the ranks. The "
     "multiplier defaults to the weight. A LossScaler gives its scale without a wait for its "
     "device."},
    {"ready", AS_METHOD(ready), METH_O,
     "ready($self, index, /)\n--\n\nSays that a gradient is final. Any thread may call it."},
    {"finish", AS_METHOD(finish), FAST,
     "finish($self, /, *, async_op=False)\n--\n\nReduces what is left, counting gradients that are "
     "not ready as zero. Raises what on_bucket raised. Collective."},
    {"cancel", AS_METHOD(cancel), FAST,
     "cancel($self, /, *, async_op=False)\n--\n\nIn place of finish(): drops the step, so that "
     "finish() raises StepCancelled on the other ranks. Collective."},
    {"result", AS_METHOD(outcome_result), METH_NOARGS,
     "result($self, /)\n--\n\nDescribes the finished step, until the next begin()."},
    {"statistics", AS_METHOD(outcome_statistics), METH_NOARGS,
     "statistics($self, /)\n--\n\nOf the finished step's gradients, as clip() has left them."},
    {"peek", AS_METHOD(outcome_peek), METH_NOARGS,
     "peek($self, /)\n--\n\nAs result(), but on a device it does not wait, and has no statistics."},
    {"device_statistics", AS_METHOD(outcome_device_statistics), METH_NOARGS,
     "device_statistics($self, /)\n--\n\nWhere a set on a device keeps its statistics."},
    {"clip", AS_METHOD(outcome_clip), FAST,
     "clip($self, /, limit, statistics=None, *, by=2)\n--\n\nClips the finished step's gradients "
     "by the norm 2 or math.inf, or by 'value'. Local."},
    {"residual", AS_METHOD(outcome_residual), METH_O,
     "residual($self, index, /)\n--\n\nWhat error feedback will add to a gradient on this rank, as "
     "bfloat16 memory that is valid until begin(); None if it is not compressed."},
    {"parameter", AS_METHOD(held_parameter), METH_O,
     "parameter($self, index, /)\n--\n\nA parameter's place, in a set that holds parameters."},
    {"update", AS_METHOD(held_update), FAST,
     "update($self, /, groups=None, group_of=None, *, async_op=False)\n--\n\nAfter finish(): "
     "updates the parameters by an Optimizer or a list of them, and gives all ranks the new ones. "
     "group_of has a place in that list, or None, for each tensor. Without groups, the caller has "
     "updated its shards. Collective."},
    {"shard", AS_METHOD(held_shard), METH_O,
     "shard($self, index, /)\n--\n\nThis rank's part of a tensor, for an optimizer of the caller's "
     "own."},
    {"gather_state", AS_METHOD(held_gather_state), FAST,
     "gather_state($self, /, index, *, master=None, first_moment=None, "
     "second_moment=None)\n--\n\nFills the arrays with a tensor's whole state in the built-in "
     "optimizers, and returns its number of updates. Collective."},
    {"load_state", AS_METHOD(held_load_state), FAST,
     "load_state($self, /, index, updates=0, *, master=None, first_moment=None, "
     "second_moment=None)\n--\n\nSets what gather_state() gives. A missing moment is zero; without "
     "a master, the parameter is taken as it lies. Collective."},
    {"settle", AS_METHOD(server_settle), METH_NOARGS,
     "settle($self, /)\n--\n\nWith a staleness other than 0: waits until all living workers have "
     "called it, and gives them the same parameters. Otherwise it does nothing."},
    {"close", AS_METHOD(close_buckets), METH_NOARGS,
     "close($self, /)\n--\n\nFrees the set once no view of it is left. In mid-step it "
     "aborts the communicator."},
    {"__enter__", AS_METHOD(enter), METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(close_buckets), METH_VARARGS, NULL},
    {0}};

static PyGetSetDef properties[] = {
    {"bucket_count", (getter)get_bucket_count, NULL, "The number of buckets, after commit.", NULL},
    {"state_bytes", (getter)held_state_bytes, NULL,
     "This rank's memory for the built-in optimizers' state so far.", NULL},
    {"lost_workers", (getter)server_lost_workers, NULL,
     "The ranks that have died while the others trained on.", NULL},
    {0}};

static PyMemberDef members[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(buckets, weak_references), READONLY, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_doc, "Buckets(comm, *, bucket_bytes=None, on_bucket=None, compression=None, "
                "error_feedback=False, reduce=None, reduce_comm=None, device=None, "
                "strategy='allreduce', staleness=0, servers=None, shared_servers=None)\n--\n\nA "
                "model's gradients, "
                "averaged in the background as they become ready. on_bucket(bucket) runs on the "
                "library's callback thread when a bucket holds its result. reduce(bucket, memory) "
                "replaces the memory with its sum over the ranks, through reduce_comm."},
    {Py_tp_new, (void *)create},
    {Py_tp_dealloc, (void *)dealloc},
    {Py_tp_finalize, (void *)finalize},
    {Py_tp_traverse, (void *)traverse},
    {Py_tp_clear, (void *)clear},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {Py_tp_members, members},
    {0}};

bool buckets_init(PyObject *module) {
    static PyType_Spec spec = {.name = "libddp.Buckets",
                               .basicsize = sizeof(buckets),
                               .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC |
                                        Py_TPFLAGS_IMMUTABLETYPE,
                               .slots = slots};
    return module_add_type(module, &spec) != NULL;
}
