#include "array.h"

#include "arguments.h"
#include "buffer.h"
#include "cuda_array.h"
#include "dlpack.h"
#include "errors.h"
#include "library.h"
#include "memory.h"

static const struct {
    element_kind kind;
    size_t bytes;
} dtypes[] = {[DDP_FLOAT32] = {ELEMENT_FLOAT, 4}, [DDP_FLOAT64] = {ELEMENT_FLOAT, 8},
              [DDP_FLOAT16] = {ELEMENT_FLOAT, 2}, [DDP_BFLOAT16] = {ELEMENT_BFLOAT, 2},
              [DDP_INT8] = {ELEMENT_INT, 1},      [DDP_UINT8] = {ELEMENT_UINT, 1},
              [DDP_INT32] = {ELEMENT_INT, 4},     [DDP_INT64] = {ELEMENT_INT, 8}};

enum { TYPE_NAME_CAPACITY = 48 };

void array_set_type(array *held, element_kind kind, size_t element_bytes) {
    held->kind = kind;
    held->element_bytes = element_bytes;
    held->dtype = 0;
    for (ddp_dtype dtype = DDP_FLOAT32; dtype <= DDP_INT64 && !held->dtype; dtype++) {
        if (dtypes[dtype].kind == kind && dtypes[dtype].bytes == element_bytes) held->dtype = dtype;
    }
}

void array_set_dtype(array *held, ddp_dtype dtype) {
    array_set_type(held, dtypes[dtype].kind, dtypes[dtype].bytes);
}

static const char *type_name(const array *held, char name[TYPE_NAME_CAPACITY]) {
    static const char *const kinds[] = {[ELEMENT_INT] = "int",
                                        [ELEMENT_UINT] = "uint",
                                        [ELEMENT_FLOAT] = "float",
                                        [ELEMENT_BFLOAT] = "bfloat",
                                        [ELEMENT_COMPLEX] = "complex"};
    if (held->kind == ELEMENT_BOOL) return "bool";
    if (held->kind == ELEMENT_UNTYPED) return "untyped bytes";
    if (held->kind == ELEMENT_OTHER) {
        (void)snprintf(name, TYPE_NAME_CAPACITY, "other %zu-byte elements", held->element_bytes);
    } else {
        (void)snprintf(name, TYPE_NAME_CAPACITY, "%s%zu", kinds[held->kind],
                       held->element_bytes * 8);
    }
    return name;
}

bool array_fail_to_export(const char *name) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return false;
    PyObject *cause = error_take();
    error_restore(Py_NewRef(cause));
    error_fail(DDP_ERROR_ARGUMENT, "%s does not give access to its memory: %S", name, cause);
    Py_DECREF(cause);
    return false;
}

static bool hold_memory(array *held, PyObject *object, const memory_extent *extent,
                        const char *name, placement *place) {
    held->owner = Py_NewRef(object);
    held->data = extent->data;
    held->bytes = extent->bytes;
    held->contiguous = true;
    if (extent->dtype) {
        array_set_dtype(held, extent->dtype);
    } else {
        array_set_type(held, ELEMENT_UNTYPED, 1);
    }
    if (extent->stream && !place->has_stream) {
        place->has_stream = true;
        place->stream = extent->stream;
    }
    /* The library waits for the device before it frees this, so the call need not keep it. */
    return placement_add(place, extent->device_type, extent->device_index, name);
}

static bool hold_any(array *held, PyObject *object, const char *name, placement *place) {
    if (!PyObject_CheckBuffer(object)) return dlpack_hold(held, object, name, place);
    const memory_extent *extent = memory_extent_of(object);
    if (extent) return hold_memory(held, object, extent, name, place);
    if (buffer_hold(held, object, name)) return placement_add(place, DDP_DEVICE_HOST, 0, name);
    if (held->view.obj || !cuda_array_is_on_device(object)) return false;
    PyErr_Clear();
    return dlpack_hold(held, object, name, place);
}

bool array_hold(array *held, PyObject *object, const char *name, array_access access, ddp_dtype as,
                placement *place) {
    if (!hold_any(held, object, name, place)) return false;
    if (!held->contiguous) {
        return error_fail(DDP_ERROR_ARGUMENT,
                          "%s is not C-contiguous. Pass a contiguous copy, from "
                          "numpy.ascontiguousarray(x) or x.contiguous().",
                          name);
    }
    if (access == ARRAY_WRITE && held->read_only) {
        return error_fail(DDP_ERROR_ARGUMENT,
                          "%s is read-only, but the result goes there. Pass a writable array.",
                          name);
    }
    if (!as) return true;
    array_set_dtype(held, as);
    return held->bytes % held->element_bytes == 0 ||
           error_fail(DDP_ERROR_ARGUMENT,
                      "%s has %zu bytes, which is no whole number of %s values.", name, held->bytes,
                      lib.ddp_dtype_name(as));
}

void array_release(array *held) {
    if (!held->view.obj && !held->owner) return;
    /* An exporter may run Python code here, which must not start with an exception set. */
    PyObject *current = PyErr_Occurred() ? error_take() : NULL;
    if (held->view.obj) PyBuffer_Release(&held->view);
    Py_CLEAR(held->owner);
    error_restore(current);
}

bool array_check_reducible(const array *held, const char *name, ddp_op op) {
    bool is_bitwise = op >= DDP_BIT_AND && op <= DDP_BIT_XOR;
    if (held->kind == ELEMENT_BOOL && op >= DDP_BIT_AND) return true;
    if ((held->kind == ELEMENT_INT || held->kind == ELEMENT_UINT) && is_bitwise) return true;
    char type[TYPE_NAME_CAPACITY];
    return held->dtype || error_fail(DDP_ERROR_ARGUMENT,
                                     "%s holds %s, which cannot be reduced. Use " DTYPE_NAMES
                                     ", or pass dtype= to read its bytes as one of those.",
                                     name, type_name(held, type));
}

bool array_check_same_type(const array *one, const char *name, const array *other,
                           const char *other_name) {
    char type[TYPE_NAME_CAPACITY];
    char other_type[TYPE_NAME_CAPACITY];
    return (one->kind == other->kind && one->element_bytes == other->element_bytes) ||
           error_fail(DDP_ERROR_ARGUMENT, "%s holds %s but %s holds %s. Give both one dtype.", name,
                      type_name(one, type), other_name, type_name(other, other_type));
}
