#include "dlpack_export.h"

#include "dlpack_types.h"
#include "gate.h"
#include "library.h"

typedef struct exported {
    dlpack_legacy legacy;
    dlpack_versioned versioned;
    int64_t length, stride;
    PyObject *owner;
} exported;

static const char legacy_name[] = "dltensor";
static const char versioned_name[] = "dltensor_versioned";

/* Consumers call this on any thread, with or without the GIL, and even while Python ends. */
static void release(exported *self) {
    if (gate_enter()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(self->owner);
        PyGILState_Release(state);
        gate_leave();
    }
    free(self);
}

static void release_legacy(dlpack_legacy *managed) { release(managed->context); }
static void release_versioned(dlpack_versioned *managed) { release(managed->context); }

/* A consumer renames the capsule that it takes. */
static void release_unless_taken(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, legacy_name)) {
        release_legacy(PyCapsule_GetPointer(capsule, legacy_name));
    } else if (PyCapsule_IsValid(capsule, versioned_name)) {
        release_versioned(PyCapsule_GetPointer(capsule, versioned_name));
    }
}

static uint8_t type_code(ddp_dtype dtype) {
    if (dtype == DDP_UINT8) return DLPACK_UINT;
    if (dtype == DDP_BFLOAT16) return DLPACK_BFLOAT;
    return dtype < DDP_INT8 ? DLPACK_FLOAT : DLPACK_INT;
}

PyObject *dlpack_export(PyObject *owner, const memory_extent *extent, bool versioned) {
    exported *self = malloc(sizeof *self);
    if (!self) return PyErr_NoMemory();
    ddp_dtype dtype = extent->dtype ? extent->dtype : DDP_UINT8;
    size_t element_bytes = lib.ddp_dtype_size(dtype);
    dlpack_tensor tensor = {.data = extent->data,
                            .device_type =
                                extent->device_type == DDP_DEVICE_CUDA ? DLPACK_CUDA : DLPACK_CPU,
                            .device_index = extent->device_index,
                            .dimensions = 1,
                            .type_code = type_code(dtype),
                            .bits = (uint8_t)(8 * element_bytes),
                            .lanes = 1,
                            .shape = &self->length,
                            .strides = &self->stride};
    *self = (exported){
        .legacy = {.tensor = tensor, .context = self, .deleter = release_legacy},
        .versioned = {.major = 1, .context = self, .deleter = release_versioned, .tensor = tensor},
        .length = (int64_t)(extent->bytes / element_bytes),
        .stride = 1,
        .owner = Py_NewRef(owner)};
    PyObject *capsule = versioned
                            ? PyCapsule_New(&self->versioned, versioned_name, release_unless_taken)
                            : PyCapsule_New(&self->legacy, legacy_name, release_unless_taken);
    if (!capsule) release(self);
    return capsule;
}
