#include "sampler.h"

#include "arguments.h"
#include "errors.h"
#include "library.h"

/* Sampler has checked that each field fits its type. */
static bool read_fields(PyObject *fields, ddp_sampler *sampler) {
    unsigned long long count = 0, seed = 0, epoch = 0, start = 0, batch_size = 0;
    int ranks = 0, shuffle = 0, drop_last = 0;
    if (!PyArg_Parse(fields, "(KKKKKipp)", &count, &seed, &epoch, &start, &batch_size, &ranks,
                     &shuffle, &drop_last)) {
        return false;
    }
    *sampler = (ddp_sampler){.struct_size = sizeof *sampler,
                             .count = count,
                             .seed = seed,
                             .epoch = epoch,
                             .start = start,
                             .batch_size = batch_size,
                             .ranks = ranks};
    if (shuffle) sampler->flags |= DDP_SAMPLER_SHUFFLE;
    if (drop_last) sampler->flags |= DDP_SAMPLER_DROP_LAST;
    return true;
}

PyObject *sampler_steps(PyObject *module, PyObject *fields) {
    (void)module;
    ddp_sampler sampler;
    uint64_t steps = 0;
    if (!read_fields(fields, &sampler) || !error_check(lib.ddp_sampler_steps(&sampler, &steps))) {
        return NULL;
    }
    return PyLong_FromUnsignedLongLong(steps);
}

static PyObject *list_of(const uint64_t *indices, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *index = PyLong_FromUnsignedLongLong(indices[i]);
        if (!index || PyList_SetItem(list, (Py_ssize_t)i, index) < 0) Py_CLEAR(list);
    }
    return list;
}

PyObject *sampler_batch(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *fields = NULL, *given_rank = NULL;
    unsigned long long step = 0;
    int32_t rank = 0;
    ddp_sampler sampler;
    if (!PyArg_ParseTuple(arguments, "OKO", &fields, &step, &given_rank) ||
        !read_fields(fields, &sampler) || !argument_index(given_rank, "rank", &rank)) {
        return NULL;
    }
    const size_t room = sampler.batch_size < sampler.count ? sampler.batch_size : sampler.count;
    uint64_t *indices = PyMem_Calloc(room > 0 ? room : 1, sizeof *indices);
    if (!indices) return PyErr_NoMemory();
    size_t count = 0;
    PyObject *list = error_check(lib.ddp_sampler_batch(&sampler, step, rank, indices, &count))
                         ? list_of(indices, count)
                         : NULL;
    PyMem_Free(indices);
    return list;
}
