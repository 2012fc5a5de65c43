/* The part of XLA's foreign function interface that the handlers use, so that they build without
 * JAX. tests/jax holds it to the c_api.h of each JAX release that is tested. */
#ifndef DDP_JAX_XLA_API_H
#define DDP_JAX_XLA_API_H

#include <stddef.h>
#include <stdint.h>

/* XLA accepts every version from this one to its own. */
enum { XLA_VERSION_MAJOR = 0, XLA_VERSION_MINOR = 1 };
enum { XLA_EXTENSION_METADATA = 1 };
enum { XLA_ATTRIBUTE_ARRAY = 1, XLA_ATTRIBUTE_STRING = 4 };
enum { XLA_INT64 = 5, XLA_FLOAT64 = 12 };
enum {
    XLA_INVALID_ARGUMENT = 3,
    XLA_DEADLINE_EXCEEDED = 4,
    XLA_FAILED_PRECONDITION = 9,
    XLA_ABORTED = 10
};

typedef struct xla_error xla_error;

typedef struct xla_extension {
    size_t struct_size;
    int type;
    struct xla_extension *next;
} xla_extension;

typedef struct {
    size_t struct_size;
    xla_extension *extensions;
    int major, minor;
} xla_version;

typedef struct {
    size_t struct_size;
    xla_version version;
    uint32_t traits;
} xla_metadata;

typedef struct {
    xla_extension base;
    xla_metadata *metadata;
} xla_metadata_extension;

typedef struct {
    size_t struct_size;
    xla_extension *extensions;
    int dtype;
    void *data;
} xla_buffer;

typedef struct {
    const char *start; /* not terminated */
    size_t length;
} xla_text;

typedef struct {
    int dtype;
    size_t count;
    const void *data;
} xla_array;

typedef struct {
    size_t struct_size;
    xla_extension *extensions;
    int64_t count;
    const int *types;
    xla_buffer **buffers;
} xla_buffers;

typedef struct {
    size_t struct_size;
    xla_extension *extensions;
    int64_t count;
    const int *types;
    xla_text **names;
    void **values;
} xla_attributes;

typedef struct {
    size_t struct_size;
    xla_extension *extensions;
    const char *message;
    int code;
} xla_error_request;

typedef struct {
    size_t struct_size;
    xla_extension *extensions;
    void *context;
    void *stream;
} xla_stream_request;

/* Later entries have moved between versions. */
typedef struct {
    size_t struct_size;
    xla_extension *extensions;
    xla_version version;
    const void *internal;
    xla_error *(*create_error)(xla_error_request *request);
    void (*unused[3])(void);
    xla_error *(*get_stream)(xla_stream_request *request);
} xla_api;

typedef struct {
    size_t struct_size;
    xla_extension *extensions;
    const xla_api *api;
    void *context;
    int stage;
    xla_buffers operands, results;
    xla_attributes attributes;
} xla_frame;

#endif
