#include "statistics.h"

#include <math.h>

#include "arguments.h"
#include "errors.h"
#include "library.h"
#include "records.h"
#include "waiting.h"

static PyObject *index_or_none(int32_t index) {
    return index < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(index);
}

PyObject *statistics_to_python(const ddp_statistics *statistics) {
    return record_new("Statistics", "(ddONNN)", statistics->sum_of_squares, statistics->max_abs,
                      statistics->not_finite ? Py_True : Py_False,
                      index_or_none(statistics->tensor), index_or_none(statistics->rank),
                      text_from_library(statistics->name));
}

bool statistics_from_python(PyObject *argument, ddp_statistics *statistics) {
    *statistics = (ddp_statistics){.struct_size = sizeof *statistics, .tensor = -1, .rank = -1};
    int not_finite = 0;
    PyObject *tensor = NULL;
    PyObject *rank = NULL;
    const char *name = NULL;
    if (!PyTuple_Check(argument) ||
        !PyArg_ParseTuple(argument, "ddpOOs", &statistics->sum_of_squares, &statistics->max_abs,
                          &not_finite, &tensor, &rank, &name)) {
        return argument_refuse(argument, "statistics", "a libddp.Statistics");
    }
    statistics->not_finite = not_finite;
    (void)snprintf(statistics->name, sizeof statistics->name, "%s", name);
    return argument_index(absent_if_none(tensor), "statistics.tensor", &statistics->tensor) &&
           argument_index(absent_if_none(rank), "statistics.rank", &statistics->rank);
}

bool statistics_hold(array *held, PyObject *argument, array_access access, placement *place) {
    if (!array_hold(held, argument, "statistics", access, DDP_UINT8, place)) return false;
    return (place->device_type != DDP_DEVICE_HOST && held->bytes == sizeof(ddp_device_statistics) &&
            (uintptr_t)held->data % _Alignof(ddp_device_statistics) == 0) ||
           error_fail(
               DDP_ERROR_ARGUMENT,
               "statistics is an array of %zu bytes. Such an array must be on a CUDA device, "
               "and have the size and alignment of 3 float64 values.",
               held->bytes);
}

bool statistics_read_clip(PyObject *by, ddp_clip *kind) {
    *kind = DDP_CLIP_NORM_2;
    if (!by) return true;
    if (PyUnicode_Check(by) && PyUnicode_CompareWithASCIIString(by, "value") == 0) {
        *kind = DDP_CLIP_VALUE;
        return true;
    }
    double norm = PyFloat_AsDouble(by);
    if (norm == INFINITY) *kind = DDP_CLIP_NORM_INFINITY;
    return norm == 2 || norm == INFINITY ||
           argument_refuse(by, "by", "2 or math.inf for that norm, or 'value'");
}

PyObject *statistics_combine(communicator *self, PyObject *argument) {
    ddp_statistics statistics;
    if (!statistics_from_python(argument, &statistics)) {
        communicator_refuse(self);
        return NULL;
    }
    if (!communicator_check(self)) return NULL;
    ddp_comm *handle = self->handle;
    waiting wait;
    self->calls++;
    waiting_begin(&wait);
    bool ok = waiting_end(&wait, lib.ddp_combine_statistics(handle, &statistics));
    self->calls--;
    return ok ? statistics_to_python(&statistics) : NULL;
}
