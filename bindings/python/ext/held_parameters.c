#include "held_parameters.h"

#include "arguments.h"
#include "errors.h"
#include "library.h"
#include "records.h"

/* The place of a str among names, of which some may be null, or -1. */
static int32_t place_among(PyObject *argument, const char *const *names, int32_t count) {
    for (int32_t i = 0; i < count && PyUnicode_Check(argument); i++) {
        if (names[i] && PyUnicode_CompareWithASCIIString(argument, names[i]) == 0) return i;
    }
    return -1;
}

bool held_read_strategy(PyObject *strategy, PyObject *staleness, ddp_buckets_options *options) {
    static const char *const names[] = {[DDP_STRATEGY_ALLREDUCE] = "allreduce",
                                        [DDP_STRATEGY_SHARDED] = "sharded",
                                        [DDP_STRATEGY_SHARDED_GRADIENTS] = "sharded_gradients",
                                        [DDP_STRATEGY_PARAMETER_SERVER] = "parameter_server",
                                        [DDP_STRATEGY_BYTEPS] = "byteps"};
    int64_t bound = staleness == Py_None ? -1 : 0;
    if (!argument_integer(absent_if_none(staleness), "staleness", 0, INT32_MAX, &bound)) {
        return argument_refuse(staleness, "staleness",
                               "a number of updates from 0 up, or None for no bound");
    }
    options->staleness = (int32_t)bound;
    if (strategy) options->strategy = place_among(strategy, names, DDP_STRATEGY_BYTEPS + 1);
    return options->strategy >= 0 ||
           argument_refuse(strategy, "strategy",
                           "'allreduce', 'sharded', 'sharded_gradients', 'parameter_server' or "
                           "'byteps'");
}

PyObject *held_parameter(buckets *self, PyObject *argument) {
    int32_t index = 0;
    ddp_region region = {.struct_size = sizeof region};
    if (!argument_index(argument, "index", &index) || !buckets_check_callable(self, EXCLUSIVE) ||
        !error_check(lib.ddp_buckets_parameter(self->set->handle, index, &region))) {
        return NULL;
    }
    region.stream = NULL;
    return bucket_set_memory(self->set, &region);
}

PyObject *held_shard(buckets *self, PyObject *argument) {
    int32_t index = 0;
    ddp_shard shard = {.struct_size = sizeof shard};
    const ddp_region *tensor = buckets_find_tensor(self, argument, &index);
    if (!tensor || !buckets_check_callable(self, EXCLUSIVE) ||
        !error_check(lib.ddp_buckets_shard(self->set->handle, index, &shard))) {
        return NULL;
    }
    bucket_set *set = self->set;
    ddp_region gradient = {.data = shard.gradient, .count = shard.count, .dtype = tensor->dtype};
    ddp_region parameter = {.data = shard.parameter, .count = shard.count, .dtype = tensor->dtype};
    set->references++; /* making an object may run a finalizer that closes the set */
    PyObject *of_gradient = bucket_set_memory(set, &gradient);
    PyObject *of_parameter = of_gradient ? bucket_set_memory(set, &parameter) : NULL;
    PyObject *record = of_parameter ? record_new("Shard", "(nnOO)", (Py_ssize_t)shard.offset,
                                                 (Py_ssize_t)shard.count, of_gradient, of_parameter)
                                    : NULL;
    Py_XDECREF(of_gradient);
    Py_XDECREF(of_parameter);
    bucket_set_release(set);
    return record;
}

PyObject *held_state_bytes(buckets *self, void *unused) {
    (void)unused;
    if (!buckets_check_callable(self, EXCLUSIVE)) return NULL;
    return PyLong_FromSize_t(lib.ddp_buckets_state_bytes(self->set->handle));
}

/* ---- Updates */

typedef struct update_plan {
    ddp_optimizer *groups;
    size_t group_count;
    int32_t *group_of;
} update_plan;

static bool read_group(PyObject *argument, ddp_optimizer *group) {
    static const char *const kinds[] = {
        [DDP_SGD] = "sgd", [DDP_ADAM] = "adam", [DDP_ADAMW] = "adamw"};
    *group = (ddp_optimizer){.struct_size = sizeof *group,
                             .set = DDP_OPTIMIZER_SET_BETA1 | DDP_OPTIMIZER_SET_BETA2 |
                                    DDP_OPTIMIZER_SET_EPSILON};
    PyObject *kind = NULL;
    if (!PyTuple_Check(argument) ||
        !PyArg_ParseTuple(argument, "Oddddpddd", &kind, &group->learning_rate, &group->weight_decay,
                          &group->momentum, &group->dampening, &group->nesterov, &group->beta1,
                          &group->beta2, &group->epsilon)) {
        return argument_refuse(argument, "A group",
                               "a libddp.Optimizer whose settings are numbers");
    }
    group->kind = place_among(kind, kinds, DDP_ADAMW + 1);
    /* The record has Adam's defaults whatever its kind, and the library refuses them for SGD. */
    if (group->kind == DDP_SGD) group->beta1 = group->beta2 = group->epsilon = 0;
    return group->kind > 0 || argument_refuse(kind, "kind", "'sgd', 'adam' or 'adamw'");
}

static bool read_groups(PyObject *argument, update_plan *plan) {
    if (!argument) return true;
    bool is_several = PyList_Check(argument) || PyTuple_CheckExact(argument);
    PyObject *groups = is_several ? PySequence_Tuple(argument) : PyTuple_Pack(1, argument);
    if (!groups) return false;
    plan->group_count = (size_t)PyTuple_Size(groups);
    plan->groups = calloc(plan->group_count + 1, sizeof *plan->groups);
    if (!plan->groups) PyErr_NoMemory();
    bool ok = plan->groups != NULL;
    for (size_t i = 0; ok && i < plan->group_count; i++)
        ok = read_group(PyTuple_GetItem(groups, (Py_ssize_t)i), &plan->groups[i]);
    Py_DECREF(groups);
    return ok;
}

static bool read_group_of(PyObject *argument, int32_t tensors, update_plan *plan) {
    if (!argument) return true;
    PyObject *places = PySequence_Tuple(argument);
    if (!places)
        return argument_refuse(argument, "group_of", "a list with an entry for each tensor");
    plan->group_of = calloc((size_t)tensors + 1, sizeof *plan->group_of);
    if (!plan->group_of) PyErr_NoMemory();
    bool ok = plan->group_of &&
              (PyTuple_Size(places) == tensors ||
               error_fail(DDP_ERROR_ARGUMENT,
                          "group_of has %zd entries, but the set has %d tensors. Give each tensor "
                          "the number of its group, or None.",
                          PyTuple_Size(places), tensors));
    for (int32_t i = 0; ok && i < tensors; i++) {
        plan->group_of[i] = -1;
        ok = argument_index(absent_if_none(PyTuple_GetItem(places, i)), "An entry of group_of",
                            &plan->group_of[i]);
    }
    Py_DECREF(places);
    return ok;
}

static ddp_status submit_update(ddp_buckets *handle, const void *arguments, ddp_work **work) {
    const update_plan *plan = arguments;
    return lib.ddp_buckets_update(handle, plan->group_count ? plan->groups : NULL,
                                  plan->group_count, plan->group_of, work);
}

PyObject *held_update(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                      PyObject *keywords) {
    enum { GROUPS, GROUP_OF, ASYNC_OP };
    static const signature shape = {"update", 0, 2, {"groups", "group_of", "async_op"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    if (!buckets_check_callable(self, EXCLUSIVE)) return NULL;
    int32_t tensors = self->set->tensor_count;
    update_plan plan = {0};
    bool async_op = false;
    PyObject *result = NULL;
    set_call call;
    if (!arguments_sort(&shape, arguments, count, keywords, values) ||
        !argument_flag(values[ASYNC_OP], &async_op) || !read_groups(values[GROUPS], &plan) ||
        !read_group_of(values[GROUP_OF], tensors, &plan)) {
        communicator_refuse(self->comm);
    } else if (async_op) {
        result = buckets_submit_async(self, submit_update, &plan);
    } else if (buckets_call_begin(self, EXCLUSIVE, &call) &&
               buckets_call_end(self, &call, submit_update(call.set->handle, &plan, NULL))) {
        result = Py_NewRef(Py_None);
    }
    free(plan.groups);
    free(plan.group_of);
    return result;
}

/* ---- The optimizers' state */

enum { MASTER, FIRST_MOMENT, SECOND_MOMENT, STATE_ARRAYS };

/* Starts zeroed. */
typedef struct lent_state {
    int32_t index;
    array held[STATE_ARRAYS];
    ddp_optimizer_state state;
} lent_state;

/* `names` and `arrays` are in the order of the enumeration. Release after a failure too. */
static bool lend_state(buckets *self, PyObject *index, const char *const *names,
                       PyObject *const *arrays, array_access access, lent_state *lent) {
    const ddp_region *tensor = buckets_find_tensor(self, index, &lent->index);
    if (!tensor) return false;
    size_t count = tensor->count;
    ddp_dtype dtype = tensor->dtype == DDP_FLOAT64 ? DDP_FLOAT64 : DDP_FLOAT32;
    for (int i = 0; i < STATE_ARRAYS; i++) {
        if (!arrays[i]) continue;
        placement host = {.device_type = DDP_DEVICE_HOST, .has_device = true};
        array *held = &lent->held[i];
        if (!array_hold(held, arrays[i], names[i], access, 0, &host)) return false;
        if (held->dtype != dtype || array_count(held) != count) {
            return error_fail(DDP_ERROR_ARGUMENT,
                              "%s does not fit tensor %d. Pass an array of %zu %s values.",
                              names[i], lent->index, count, lib.ddp_dtype_name(dtype));
        }
    }
    lent->state.struct_size = sizeof lent->state;
    lent->state.master = lent->held[MASTER].data;
    lent->state.first_moment = lent->held[FIRST_MOMENT].data;
    lent->state.second_moment = lent->held[SECOND_MOMENT].data;
    return true;
}

static void release_state(lent_state *lent) {
    for (int i = 0; i < STATE_ARRAYS; i++) array_release(&lent->held[i]);
}

PyObject *held_gather_state(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                            PyObject *keywords) {
    enum { INDEX, ARRAYS };
    static const signature shape = {
        "gather_state", 1, 1, {"index", "master", "first_moment", "second_moment"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    if (!buckets_check_callable(self, EXCLUSIVE)) return NULL;
    lent_state lent = {0};
    set_call call;
    bool ok =
        arguments_sort(&shape, arguments, count, keywords, values) &&
        lend_state(self, values[INDEX], shape.names + ARRAYS, values + ARRAYS, ARRAY_WRITE, &lent);
    if (!ok) communicator_refuse(self->comm);
    ok = ok && buckets_call_begin(self, EXCLUSIVE, &call) &&
         buckets_call_end(self, &call,
                          lib.ddp_buckets_gather_state(call.set->handle, lent.index, &lent.state));
    release_state(&lent);
    return ok ? PyLong_FromLongLong(lent.state.updates) : NULL;
}

PyObject *held_load_state(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                          PyObject *keywords) {
    enum { INDEX, UPDATES, ARRAYS };
    static const signature shape = {
        "load_state", 1, 2, {"index", "updates", "master", "first_moment", "second_moment"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    if (!buckets_check_callable(self, EXCLUSIVE)) return NULL;
    lent_state lent = {0};
    set_call call;
    bool ok =
        arguments_sort(&shape, arguments, count, keywords, values) &&
        argument_integer(values[UPDATES], "updates", 0, INT64_MAX, &lent.state.updates) &&
        lend_state(self, values[INDEX], shape.names + ARRAYS, values + ARRAYS, ARRAY_READ, &lent);
    if (!ok) communicator_refuse(self->comm);
    ok = ok && buckets_call_begin(self, EXCLUSIVE, &call) &&
         buckets_call_end(self, &call,
                          lib.ddp_buckets_load_state(call.set->handle, lent.index, &lent.state));
    release_state(&lent);
    return ok ? Py_NewRef(Py_None) : NULL;
}
