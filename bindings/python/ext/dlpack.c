#include "dlpack.h"

#include "cuda_array.h"
#include "dlpack_types.h"
#include "errors.h"

static PyObject *method_name;
static PyObject *no_arguments;
static PyObject *versioned_request;

bool dlpack_init(void) {
    method_name = PyUnicode_InternFromString("__dlpack__");
    no_arguments = PyTuple_New(0);
    versioned_request = Py_BuildValue("{s(ii)sO}", "max_version", 1, 0, "copy", Py_False);
    return method_name && no_arguments && versioned_request;
}

static element_kind kind_of(const dlpack_tensor *tensor) {
    static const element_kind by_code[] = {ELEMENT_INT,   ELEMENT_UINT,   ELEMENT_FLOAT,
                                           ELEMENT_OTHER, ELEMENT_BFLOAT, ELEMENT_COMPLEX,
                                           ELEMENT_BOOL};
    bool known = tensor->lanes == 1 && tensor->type_code < sizeof by_code / sizeof *by_code;
    return known ? by_code[tensor->type_code] : ELEMENT_OTHER;
}

static bool locate(const dlpack_tensor *tensor, const char *name, placement *place) {
    int32_t device = tensor->device_type;
    if (device == DLPACK_CPU || device == DLPACK_CUDA_PINNED || device == DLPACK_ROCM_PINNED)
        return placement_add(place, DDP_DEVICE_HOST, 0, name);
    if (device == DLPACK_CUDA)
        return placement_add(place, DDP_DEVICE_CUDA, tensor->device_index, name);
    return error_fail(DDP_ERROR_UNSUPPORTED,
                      "%s is neither in host memory nor in a CUDA device's: its DLPack device type "
                      "is %d. Move it.",
                      name, device);
}

static bool describe(array *held, const dlpack_tensor *tensor, const char *name, placement *place) {
    if (!locate(tensor, name, place)) return false;
    size_t bits = (size_t)tensor->bits * tensor->lanes;
    if (bits == 0 || bits % 8 != 0) {
        return error_fail(DDP_ERROR_ARGUMENT,
                          "%s has elements of %zu bits. Pass a uint8 view of it.", name, bits);
    }
    array_set_type(held, kind_of(tensor), bits / 8);

    size_t count = 1;
    bool dense = true;
    bool overflow = false;
    for (int32_t i = tensor->dimensions - 1; i >= 0; i--) {
        int64_t length = tensor->shape[i];
        if (tensor->strides && length != 1 && (size_t)tensor->strides[i] != count) dense = false;
        overflow |= length < 0 || __builtin_mul_overflow(count, (size_t)length, &count);
    }
    if (overflow || __builtin_mul_overflow(count, held->element_bytes, &held->bytes)) {
        return error_fail(DDP_ERROR_ARGUMENT, "%s has a shape that no memory can hold.", name);
    }
    held->contiguous = dense || count == 0;
    held->data = tensor->data ? tensor->data + tensor->byte_offset : NULL;
    return true;
}

/* The capsule is kept, not consumed, so its own destructor gives the tensor back. */
static bool read_capsule(array *held, const char *name, placement *place) {
    if (!held->owner) return array_fail_to_export(name);
    if (PyCapsule_IsValid(held->owner, "dltensor"))
        return describe(held, PyCapsule_GetPointer(held->owner, "dltensor"), name, place);
    const dlpack_versioned *managed = PyCapsule_GetPointer(held->owner, "dltensor_versioned");
    if (!managed) return array_fail_to_export(name);
    if (managed->major != 1) {
        return error_fail(DDP_ERROR_UNSUPPORTED, "%s uses DLPack %u.%u, and libddp reads only 1.x.",
                          name, managed->major, managed->minor);
    }
    /* A result written to a copy would be lost. */
    held->read_only = (managed->flags & (DLPACK_READ_ONLY | DLPACK_COPIED)) != 0;
    return describe(held, &managed->tensor, name, place);
}

static PyObject *request_capsule(PyObject *method, PyObject *versioned, PyObject *legacy) {
    PyObject *capsule = PyObject_Call(method, no_arguments, versioned);
    if (capsule || !PyErr_ExceptionMatches(PyExc_TypeError)) return capsule;
    PyErr_Clear();
    return PyObject_Call(method, no_arguments, legacy);
}

/* The exporter makes the stream wait for whatever still writes the array. */
static PyObject *request_for_stream(PyObject *method, void *stream) {
    PyObject *legacy =
        Py_BuildValue("{sN}", "stream", stream ? PyLong_FromVoidPtr(stream) : PyLong_FromLong(1));
    PyObject *versioned = legacy ? PyNumber_Or(versioned_request, legacy) : NULL;
    PyObject *capsule = versioned ? request_capsule(method, versioned, legacy) : NULL;
    Py_XDECREF(legacy);
    Py_XDECREF(versioned);
    return capsule;
}

/* The stream that the array's framework is using, if it tells. Sets no exception. */
static bool find_current_stream(PyObject *object, int32_t device_index, void **stream) {
    PyObject *capsule =
        PyObject_GetAttrString((PyObject *)Py_TYPE(object), "__dlpack_c_exchange_api__");
    const dlpack_exchange *table =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    bool found = table && table->major == 1 && table->current_stream &&
                 table->current_stream(DLPACK_CUDA, device_index, stream) == 0;
    Py_XDECREF(capsule);
    PyErr_Clear();
    if (found) *stream = stream_from_protocol(*stream);
    return found || cuda_array_find_stream(object, stream);
}

/* Only the first export shows that an array is on a device, and host arrays refuse a stream. */
static bool join_stream(array *held, PyObject *object, PyObject *method, const char *name,
                        placement *place) {
    void *current = NULL;
    bool is_known = find_current_stream(object, place->device_index, &current);
    if (!place->has_stream) place->stream = is_known ? current : NULL;
    place->has_stream = place->holds_arrays = true;
    if (is_known && current == place->stream) return true;
    Py_CLEAR(held->owner);
    held->owner = request_for_stream(method, place->stream);
    return read_capsule(held, name, place);
}

bool dlpack_hold(array *held, PyObject *object, const char *name, placement *place) {
    if (PyCapsule_CheckExact(object)) {
        held->owner = Py_NewRef(object);
        return read_capsule(held, name, place);
    }
    PyObject *method = PyObject_GetAttr(object, method_name);
    if (!method) {
        if (!PyErr_ExceptionMatches(PyExc_AttributeError)) return array_fail_to_export(name);
        PyErr_Clear();
        return cuda_array_hold(held, object, name, place);
    }
    held->owner = request_capsule(method, versioned_request, NULL);
    bool ok = read_capsule(held, name, place) && (place->device_type == DDP_DEVICE_HOST ||
                                                  join_stream(held, object, method, name, place));
    Py_DECREF(method);
    return ok;
}
