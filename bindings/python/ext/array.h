/* A caller's array, held in place without a copy. */
#ifndef DDP_PYTHON_ARRAY_H
#define DDP_PYTHON_ARRAY_H

#include "placement.h"

typedef enum element_kind {
    ELEMENT_OTHER,
    ELEMENT_UNTYPED, /* memory from Communicator.alloc */
    ELEMENT_BOOL,
    ELEMENT_INT,
    ELEMENT_UINT,
    ELEMENT_FLOAT,
    ELEMENT_BFLOAT,
    ELEMENT_COMPLEX
} element_kind;

/* Starts zeroed. Must not be moved while it is held, since a Py_buffer may point into itself. */
typedef struct array {
    void *data;
    size_t bytes;
    size_t element_bytes;
    element_kind kind;
    ddp_dtype dtype; /* 0 if the library has no such type */
    bool read_only;
    bool contiguous;
    Py_buffer view;
    PyObject *owner; /* if there is no view: a DLPack capsule, or the array itself */
} array;

typedef enum array_access { ARRAY_READ, ARRAY_WRITE } array_access;

/* `name` is the parameter's. A nonzero `as` reinterprets the bytes. The array must lie where
 * `place` says, or tells it. Release after a failure too. */
bool array_hold(array *held, PyObject *object, const char *name, array_access access, ddp_dtype as,
                placement *place);
void array_release(array *held);

/* Fails unless the library can apply the op to the elements, or to their bytes with that effect. */
bool array_check_reducible(const array *held, const char *name, ddp_op op);
bool array_check_same_type(const array *one, const char *name, const array *other,
                           const char *other_name);

static inline size_t array_count(const array *held) {
    return held->bytes ? held->bytes / held->element_bytes : 0;
}

/* For the sources of arrays. */
void array_set_type(array *held, element_kind kind, size_t element_bytes);
void array_set_dtype(array *held, ddp_dtype dtype);
bool array_fail_to_export(const char *name);

#endif
