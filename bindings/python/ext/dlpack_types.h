/* The layouts and constants of DLPack 1.x. */
#ifndef DDP_PYTHON_DLPACK_TYPES_H
#define DDP_PYTHON_DLPACK_TYPES_H

#include <stdint.h>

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

typedef struct dlpack_legacy {
    dlpack_tensor tensor;
    void *context;
    void (*deleter)(struct dlpack_legacy *self);
} dlpack_legacy;

typedef struct dlpack_versioned {
    uint32_t major;
    uint32_t minor;
    void *context;
    void (*deleter)(struct dlpack_versioned *self);
    uint64_t flags;
    dlpack_tensor tensor;
} dlpack_versioned;

/* The table behind a type's __dlpack_c_exchange_api__. */
typedef struct dlpack_exchange {
    uint32_t major;
    uint32_t minor;
    void *older_table;
    void *conversions[4];
    int (*current_stream)(int32_t device_type, int32_t device_index, void **stream);
} dlpack_exchange;

enum { DLPACK_CPU = 1, DLPACK_CUDA = 2, DLPACK_CUDA_PINNED = 3, DLPACK_ROCM_PINNED = 11 };
enum { DLPACK_INT = 0, DLPACK_UINT = 1, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4 };
enum { DLPACK_READ_ONLY = 1, DLPACK_COPIED = 2 };

#endif
