#include "tensors.h"

#include "arguments.h"
#include "errors.h"
#include "library.h"
#include "scaler.h"
#include "statistics.h"
#include "tensor_list.h"
#include "waiting.h"

/* What all passes share. Starts zeroed. */
typedef struct pass {
    placement place;
    ddp_call_options options;
    tensor_list in, out;
    array device_statistics;
    PyObject *scaler;
    ddp_statistics statistics;
} pass;

/* Once the arrays are held. `in_device_memory` and `unscale` may be absent. */
static bool pass_prepare(pass *self, PyObject *in_device_memory, array_access access,
                         PyObject *unscale) {
    if (!scaler_hold(unscale, "unscale", &self->scaler, &self->options.unscale) ||
        (in_device_memory &&
         !statistics_hold(&self->device_statistics, in_device_memory, access, &self->place))) {
        return false;
    }
    placement_apply(&self->place, &self->options);
    self->options.device_statistics = self->device_statistics.data;
    self->statistics.struct_size = sizeof self->statistics;
    return true;
}

/* Null if they are in the device's memory, so that the host need not wait. */
static ddp_statistics *pass_host_statistics(pass *self) {
    return self->options.device_statistics ? NULL : &self->statistics;
}

static PyObject *pass_end(pass *self, bool ok, const ddp_statistics *result) {
    tensor_list_release(&self->in);
    tensor_list_release(&self->out);
    array_release(&self->device_statistics);
    Py_XDECREF(self->scaler);
    if (!ok) return NULL;
    return result ? statistics_to_python(result) : Py_NewRef(Py_None);
}

static PyObject *scale(PyObject *module, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords) {
    enum { ARRAYS, FACTOR, DTYPE, UNSCALE, STATISTICS, STREAM, DEVICE };
    static const signature shape = {
        "scale_tensors",
        1,
        2,
        {"arrays", "factor", "dtype", "unscale", "statistics", "stream", "device"}};
    (void)module;
    PyObject *values[MOST_PARAMETERS] = {0};
    double factor = 1;
    ddp_dtype dtype = 0;
    pass self = {0};
    bool ok = arguments_sort(&shape, arguments, count, keywords, values) &&
              argument_number(values[FACTOR], "factor", &factor) &&
              argument_dtype(values[DTYPE], &dtype) && waiting_check_not_in_signal_handler() &&
              placement_read(&self.place, values[DEVICE], values[STREAM]) &&
              tensor_list_hold(&self.in, values[ARRAYS], "arrays",
                               factor == 1 && !values[UNSCALE] ? ARRAY_READ : ARRAY_WRITE, dtype,
                               &self.place) &&
              pass_prepare(&self, values[STATISTICS], ARRAY_WRITE, values[UNSCALE]);
    ddp_statistics *found = pass_host_statistics(&self);
    if (ok) {
        waiting wait;
        waiting_begin(&wait);
        ok = waiting_end(&wait, lib.ddp_tensors_scale(self.in.tensors, self.in.count, factor, found,
                                                      &self.options));
    }
    return pass_end(&self, ok, found);
}

static PyObject *transfer(const char *name, __typeof__(ddp_tensors_copy) *run,
                          PyObject *const *arguments, Py_ssize_t count, PyObject *keywords) {
    enum { ARRAYS, OUT, FACTOR, DTYPE, OUT_DTYPE, UNSCALE, STATISTICS, STREAM, DEVICE };
    const signature shape = {name,
                             2,
                             3,
                             {"arrays", "out", "factor", "dtype", "out_dtype", "unscale",
                              "statistics", "stream", "device"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    double factor = 1;
    ddp_dtype dtype = 0;
    ddp_dtype out_dtype = 0;
    pass self = {0};
    bool ok =
        arguments_sort(&shape, arguments, count, keywords, values) &&
        argument_number(values[FACTOR], "factor", &factor) &&
        argument_dtype(values[DTYPE], &dtype) && argument_dtype(values[OUT_DTYPE], &out_dtype) &&
        waiting_check_not_in_signal_handler() &&
        placement_read(&self.place, values[DEVICE], values[STREAM]) &&
        tensor_list_hold(&self.in, values[ARRAYS], "arrays", ARRAY_READ, dtype, &self.place) &&
        tensor_list_hold(&self.out, values[OUT], "out", ARRAY_WRITE, out_dtype, &self.place) &&
        (self.in.count == self.out.count ||
         error_fail(DDP_ERROR_ARGUMENT,
                    "arrays has %zu entries and out has %zu. Give one output for each array.",
                    self.in.count, self.out.count)) &&
        pass_prepare(&self, values[STATISTICS], ARRAY_WRITE, values[UNSCALE]);
    ddp_statistics *found = pass_host_statistics(&self);
    if (ok) {
        waiting wait;
        waiting_begin(&wait);
        ok = waiting_end(&wait, run(self.in.tensors, self.out.tensors, self.in.count, factor, found,
                                    &self.options));
    }
    return pass_end(&self, ok, found);
}

static PyObject *copy(PyObject *module, PyObject *const *arguments, Py_ssize_t count,
                      PyObject *keywords) {
    (void)module;
    return transfer("copy_tensors", lib.ddp_tensors_copy, arguments, count, keywords);
}

static PyObject *add(PyObject *module, PyObject *const *arguments, Py_ssize_t count,
                     PyObject *keywords) {
    (void)module;
    return transfer("add_tensors", lib.ddp_tensors_add, arguments, count, keywords);
}

static bool could_lie_on_a_device(PyObject *given) {
    return PyCapsule_CheckExact(given) || PyObject_HasAttrString(given, "__dlpack__") ||
           PyObject_HasAttrString(given, "__cuda_array_interface__");
}

static PyObject *clip(PyObject *module, PyObject *const *arguments, Py_ssize_t count,
                      PyObject *keywords) {
    enum { ARRAYS, LIMIT, STATISTICS, BY, DTYPE, STREAM, DEVICE };
    static const signature shape = {
        "clip_tensors", 3, 3, {"arrays", "limit", "statistics", "by", "dtype", "stream", "device"}};
    (void)module;
    PyObject *values[MOST_PARAMETERS] = {0};
    if (!arguments_sort(&shape, arguments, count, keywords, values)) return NULL;
    PyObject *given = values[STATISTICS];
    bool is_array = !PyTuple_Check(given) && could_lie_on_a_device(given);
    double limit = 0;
    ddp_clip kind = 0;
    ddp_dtype dtype = 0;
    pass self = {0};
    bool ok =
        argument_number(values[LIMIT], "limit", &limit) &&
        (is_array || statistics_from_python(given, &self.statistics)) &&
        statistics_read_clip(values[BY], &kind) && argument_dtype(values[DTYPE], &dtype) &&
        waiting_check_not_in_signal_handler() &&
        placement_read(&self.place, values[DEVICE], values[STREAM]) &&
        tensor_list_hold(&self.in, values[ARRAYS], "arrays", ARRAY_WRITE, dtype, &self.place) &&
        pass_prepare(&self, is_array ? given : NULL, ARRAY_READ, NULL);
    if (ok) {
        waiting wait;
        waiting_begin(&wait);
        ok = waiting_end(&wait, lib.ddp_tensors_clip(self.in.tensors, self.in.count, kind, limit,
                                                     pass_host_statistics(&self), &self.options));
    }
    return pass_end(&self, ok, NULL);
}

enum { FAST = METH_FASTCALL | METH_KEYWORDS };

#define PASS_KEYWORDS "unscale=None, statistics=None, stream=None, device=None"

static PyMethodDef functions[] = {
    {"scale_tensors", AS_METHOD(scale), FAST,
     "scale_tensors(arrays, factor=1.0, *, dtype=None, " PASS_KEYWORDS
     ")\n--\n\nMultiplies the arrays in place, and "
     "returns the result's Statistics, or writes them to statistics, an array on their device. A "
     "factor of 1 only reads. It is divided by the scale of the LossScaler unscale."},
    {"copy_tensors", AS_METHOD(copy), FAST,
     "copy_tensors(arrays, out, factor=1.0, *, dtype=None, out_dtype=None, " PASS_KEYWORDS
     ")\n--\n\nSets each of out "
     "to factor times its array, cast among float32, float16 and bfloat16. Otherwise as "
     "scale_tensors."},
    {"add_tensors", AS_METHOD(add), FAST,
     "add_tensors(arrays, out, factor=1.0, *, dtype=None, out_dtype=None, " PASS_KEYWORDS
     ")\n--\n\nAs copy_tensors, "
     "but adds to out."},
    {"clip_tensors", AS_METHOD(clip), FAST,
     "clip_tensors(arrays, limit, statistics, *, by=2, dtype=None, stream=None, "
     "device=None)\n--\n\nClips in place by the "
     "norm 2 or math.inf, or by 'value'. Does nothing if the statistics are not finite."},
    {0}};

bool tensors_init(PyObject *module) { return PyModule_AddFunctions(module, functions) == 0; }
