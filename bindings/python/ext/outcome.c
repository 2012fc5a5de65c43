#include "outcome.h"

#include "arguments.h"
#include "errors.h"
#include "library.h"
#include "records.h"
#include "statistics.h"

/* Only a device's figures make the call wait, so on the host it keeps the GIL. */
static bool is_on_host(const buckets *self) {
    return self->set && self->set->place.device_type == DDP_DEVICE_HOST;
}

static bool read_step(buckets *self, __typeof__(ddp_buckets_result) *read, ddp_step_result *step) {
    if (is_on_host(self))
        return buckets_check_callable(self, EXCLUSIVE) &&
               error_check(read(self->set->handle, step));
    set_call call;
    return buckets_call_begin(self, EXCLUSIVE, &call) &&
           buckets_call_end(self, &call, read(call.set->handle, step)) && buckets_check_open(self);
}

static bool read_statistics(buckets *self, ddp_statistics *found) {
    if (is_on_host(self)) {
        return buckets_check_callable(self, EXCLUSIVE) &&
               error_check(lib.ddp_buckets_statistics(self->set->handle, found));
    }
    set_call call;
    return buckets_call_begin(self, EXCLUSIVE, &call) &&
           buckets_call_end(self, &call, lib.ddp_buckets_statistics(call.set->handle, found));
}

static PyObject *describe_step(buckets *self, __typeof__(ddp_buckets_result) *read) {
    ddp_step_result step = {.struct_size = sizeof step};
    if (!read_step(self, read, &step)) return NULL;
    /* Making the tuple may run finalizers, and so let another thread begin a step or close. */
    int collecting = PyGC_Disable();
    PyObject *indices = PyTuple_New(step.unused_count);
    if (collecting) PyGC_Enable();
    for (int32_t i = 0; indices && i < step.unused_count; i++) {
        PyObject *index = PyLong_FromLong(step.unused[i]);
        if (!index || PyTuple_SetItem(indices, i, index) < 0) Py_CLEAR(indices);
    }
    if (step.should_stop) self->comm->owes_stop = false;
    PyObject *stop_rank = step.should_stop ? PyLong_FromLong(step.stop_rank) : Py_NewRef(Py_None);
    PyObject *not_finite = step.not_finite ? Py_True : Py_False;
    if (step.not_finite < 0) not_finite = Py_None;
    return record_new("StepResult", "(KdddONON)", (unsigned long long)step.step, step.total_weight,
                      step.sum_of_squares, step.max_abs, not_finite, indices,
                      step.should_stop ? Py_True : Py_False, stop_rank);
}

PyObject *outcome_result(buckets *self, PyObject *unused) {
    (void)unused;
    return describe_step(self, lib.ddp_buckets_result);
}

PyObject *outcome_peek(buckets *self, PyObject *unused) {
    (void)unused;
    return describe_step(self, lib.ddp_buckets_peek);
}

PyObject *outcome_statistics(buckets *self, PyObject *unused) {
    (void)unused;
    ddp_statistics found = {.struct_size = sizeof found};
    return read_statistics(self, &found) ? statistics_to_python(&found) : NULL;
}

PyObject *outcome_device_statistics(buckets *self, PyObject *unused) {
    (void)unused;
    ddp_device_statistics *place = NULL;
    if (!buckets_check_callable(self, EXCLUSIVE) ||
        !error_check(lib.ddp_buckets_device_statistics(self->set->handle, &place))) {
        return NULL;
    }
    ddp_region region = {
        .data = place, .count = sizeof *place / sizeof(double), .dtype = DDP_FLOAT64};
    return bucket_set_memory(self->set, &region);
}

PyObject *outcome_clip(buckets *self, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords) {
    enum { LIMIT, STATISTICS, BY };
    static const signature shape = {"clip", 1, 2, {"limit", "statistics", "by"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    double limit = 0;
    ddp_clip kind = 0;
    ddp_statistics given;
    set_call call;
    if (!arguments_sort(&shape, arguments, count, keywords, values) ||
        !argument_number(values[LIMIT], "limit", &limit) ||
        (values[STATISTICS] && !statistics_from_python(values[STATISTICS], &given)) ||
        !statistics_read_clip(values[BY], &kind) || !buckets_call_begin(self, EXCLUSIVE, &call) ||
        !buckets_call_end(self, &call,
                          lib.ddp_buckets_clip(call.set->handle, kind, limit,
                                               values[STATISTICS] ? &given : NULL))) {
        return NULL;
    }
    Py_RETURN_NONE;
}

PyObject *outcome_residual(buckets *self, PyObject *argument) {
    int32_t index = 0;
    ddp_region region = {.struct_size = sizeof region};
    if (!argument_index(argument, "index", &index) || !buckets_check_callable(self, EXCLUSIVE) ||
        !error_check(lib.ddp_buckets_residual(self->set->handle, index, &region))) {
        return NULL;
    }
    return region.count ? bucket_set_memory(self->set, &region) : Py_NewRef(Py_None);
}
