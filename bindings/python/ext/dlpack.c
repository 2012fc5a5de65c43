#include "dlpack.h"

#include "errors.h"

/* The layouts and constants of DLPack 1.x. The legacy struct starts with the tensor. */
typedef struct dlpack_tensor {
    char *data;
    int32_t device_type;
    int32_t device_index;
    int32_t dimensions;
    uint8_t type_code;
    uint8_t bits;
    uint16_t lanes;
    const int64_t *shape;
    const int64_t *strides; /* in elements; null if contiguous */
    uint64_t byte_offset;
} dlpack_tensor;

typedef struct dlpack_versioned {
    uint32_t major;
    uint32_t minor;
    void *context;
    void (*deleter)(struct dlpack_versioned *self);
    uint64_t flags;
    dlpack_tensor tensor;
} dlpack_versioned;

enum { DEVICE_CPU = 1, DEVICE_CUDA_PINNED_HOST = 3, DEVICE_ROCM_PINNED_HOST = 11 };
enum { FLAG_READ_ONLY = 1, FLAG_COPIED = 2 };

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

static bool describe(array *held, const dlpack_tensor *tensor, const char *name) {
    int32_t device = tensor->device_type;
    if (device != DEVICE_CPU && device != DEVICE_CUDA_PINNED_HOST &&
        device != DEVICE_ROCM_PINNED_HOST) {
        return error_fail(DDP_ERROR_UNSUPPORTED,
                          "%s is not in host memory: its DLPack device type is %d. Move it to the "
                          "CPU.",
                          name, device);
    }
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

static PyObject *request_capsule(PyObject *method) {
    PyObject *capsule = PyObject_Call(method, no_arguments, versioned_request);
    if (capsule || !PyErr_ExceptionMatches(PyExc_TypeError)) return capsule;
    PyErr_Clear();
    return PyObject_CallNoArgs(method);
}

static bool export_capsule(array *held, PyObject *object, const char *name) {
    PyObject *method = PyObject_GetAttr(object, method_name);
    if (!method) {
        if (!PyErr_ExceptionMatches(PyExc_AttributeError)) return array_fail_to_export(name);
        PyErr_Clear();
        return error_fail(DDP_ERROR_ARGUMENT,
                          "%s is of %R. Pass a NumPy array, a tensor, or another object with the "
                          "buffer protocol or __dlpack__.",
                          name, Py_TYPE(object));
    }
    held->capsule = request_capsule(method);
    Py_DECREF(method);
    return held->capsule || array_fail_to_export(name);
}

/* The capsule is kept, not consumed, so its own destructor gives the tensor back. */
bool dlpack_hold(array *held, PyObject *object, const char *name) {
    if (PyCapsule_CheckExact(object)) {
        held->capsule = Py_NewRef(object);
    } else if (!export_capsule(held, object, name)) {
        return false;
    }
    if (PyCapsule_IsValid(held->capsule, "dltensor")) {
        return describe(held, PyCapsule_GetPointer(held->capsule, "dltensor"), name);
    }
    const dlpack_versioned *managed = PyCapsule_GetPointer(held->capsule, "dltensor_versioned");
    if (!managed) return array_fail_to_export(name);
    if (managed->major != 1) {
        return error_fail(DDP_ERROR_UNSUPPORTED, "%s uses DLPack %u.%u, and libddp reads only 1.x.",
                          name, managed->major, managed->minor);
    }
    /* A result written to a copy would be lost. */
    held->read_only = (managed->flags & (FLAG_READ_ONLY | FLAG_COPIED)) != 0;
    return describe(held, &managed->tensor, name);
}
