#include "tensors.h"

#include "arguments.h"
#include "errors.h"
#include "library.h"
#include "statistics.h"
#include "tensor_list.h"
#include "waiting.h"

static PyObject *scale(PyObject *module, PyObject *const *arguments, Py_ssize_t count,
                       PyObject *keywords) {
    enum { ARRAYS, FACTOR, DTYPE };
    static const signature shape = {"scale_tensors", 1, 2, {"arrays", "factor", "dtype"}};
    (void)module;
    PyObject *values[MOST_PARAMETERS] = {0};
    double factor = 1;
    ddp_dtype dtype = 0;
    tensor_list list = {0};
    ddp_statistics found = {.struct_size = sizeof found};
    bool ok = arguments_sort(&shape, arguments, count, keywords, values) &&
              argument_number(values[FACTOR], "factor", &factor) &&
              argument_dtype(values[DTYPE], &dtype) && waiting_check_not_in_signal_handler() &&
              tensor_list_hold(&list, values[ARRAYS], "arrays",
                               factor == 1 ? ARRAY_READ : ARRAY_WRITE, dtype);
    if (ok) {
        waiting wait;
        waiting_begin(&wait);
        ok = waiting_end(&wait,
                         lib.ddp_tensors_scale(list.tensors, list.count, factor, &found, NULL));
    }
    tensor_list_release(&list);
    return ok ? statistics_to_python(&found) : NULL;
}

static PyObject *transfer(const char *name, __typeof__(ddp_tensors_copy) *run,
                          PyObject *const *arguments, Py_ssize_t count, PyObject *keywords) {
    enum { ARRAYS, OUT, FACTOR, DTYPE, OUT_DTYPE };
    const signature shape = {name, 2, 3, {"arrays", "out", "factor", "dtype", "out_dtype"}};
    PyObject *values[MOST_PARAMETERS] = {0};
    double factor = 1;
    ddp_dtype dtype = 0;
    ddp_dtype out_dtype = 0;
    tensor_list in = {0};
    tensor_list out = {0};
    ddp_statistics found = {.struct_size = sizeof found};
    bool ok = arguments_sort(&shape, arguments, count, keywords, values) &&
              argument_number(values[FACTOR], "factor", &factor) &&
              argument_dtype(values[DTYPE], &dtype) &&
              argument_dtype(values[OUT_DTYPE], &out_dtype) &&
              waiting_check_not_in_signal_handler() &&
              tensor_list_hold(&in, values[ARRAYS], "arrays", ARRAY_READ, dtype) &&
              tensor_list_hold(&out, values[OUT], "out", ARRAY_WRITE, out_dtype) &&
              (in.count == out.count ||
               error_fail(DDP_ERROR_ARGUMENT,
                          "arrays has %zu entries and out has %zu. Give one output for each array.",
                          in.count, out.count));
    if (ok) {
        waiting wait;
        waiting_begin(&wait);
        ok = waiting_end(&wait, run(in.tensors, out.tensors, in.count, factor, &found, NULL));
    }
    tensor_list_release(&in);
    tensor_list_release(&out);
    return ok ? statistics_to_python(&found) : NULL;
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

static PyObject *clip(PyObject *module, PyObject *const *arguments, Py_ssize_t count,
                      PyObject *keywords) {
    enum { ARRAYS, LIMIT, STATISTICS, BY, DTYPE };
    static const signature shape = {
        "clip_tensors", 3, 3, {"arrays", "limit", "statistics", "by", "dtype"}};
    (void)module;
    PyObject *values[MOST_PARAMETERS] = {0};
    double limit = 0;
    ddp_clip kind = 0;
    ddp_dtype dtype = 0;
    tensor_list list = {0};
    ddp_statistics given;
    bool ok = arguments_sort(&shape, arguments, count, keywords, values) &&
              argument_number(values[LIMIT], "limit", &limit) &&
              statistics_from_python(values[STATISTICS], &given) &&
              statistics_read_clip(values[BY], &kind) && argument_dtype(values[DTYPE], &dtype) &&
              waiting_check_not_in_signal_handler() &&
              tensor_list_hold(&list, values[ARRAYS], "arrays", ARRAY_WRITE, dtype);
    if (ok) {
        waiting wait;
        waiting_begin(&wait);
        ok = waiting_end(&wait,
                         lib.ddp_tensors_clip(list.tensors, list.count, kind, limit, &given, NULL));
    }
    tensor_list_release(&list);
    return ok ? Py_NewRef(Py_None) : NULL;
}

enum { FAST = METH_FASTCALL | METH_KEYWORDS };

static PyMethodDef functions[] = {
    {"scale_tensors", AS_METHOD(scale), FAST,
     "scale_tensors(arrays, factor=1.0, *, dtype=None)\n--\n\nMultiplies the arrays in place, and "
     "returns the result's Statistics. A factor of 1 only reads."},
    {"copy_tensors", AS_METHOD(copy), FAST,
     "copy_tensors(arrays, out, factor=1.0, *, dtype=None, out_dtype=None)\n--\n\nSets each of out "
     "to factor times its array, cast among float32, float16 and bfloat16, and returns their "
     "Statistics."},
    {"add_tensors", AS_METHOD(add), FAST,
     "add_tensors(arrays, out, factor=1.0, *, dtype=None, out_dtype=None)\n--\n\nAs copy_tensors, "
     "but adds to out."},
    {"clip_tensors", AS_METHOD(clip), FAST,
     "clip_tensors(arrays, limit, statistics, *, by=2, dtype=None)\n--\n\nClips in place by the "
     "norm 2 or math.inf, or by 'value'. Does nothing if the statistics are not finite."},
    {0}};

bool tensors_init(PyObject *module) { return PyModule_AddFunctions(module, functions) == 0; }
