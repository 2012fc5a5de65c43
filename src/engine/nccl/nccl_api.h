/* What libddp uses of NCCL's interface, so that it builds without nccl.h.
 * tests/gpu/nccl_api_check.cpp holds all of it to that header. */
#ifndef DDP_ENGINE_NCCL_NCCL_API_H
#define DDP_ENGINE_NCCL_NCCL_API_H

#include <limits.h>
#include <stddef.h>

#ifndef NCCL_API_USES_REAL_TYPES
typedef struct nccl_handle_target *nccl_handle;
typedef void *nccl_stream;
typedef int nccl_result, nccl_dtype, nccl_op;
typedef struct nccl_id {
    char bytes[128];
} nccl_id;
typedef struct nccl_settings nccl_config;
#endif

/* ncclConfig_t as of the release below. Later ones fill in their defaults for the rest. */
struct nccl_settings {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, fewest_blocks, most_blocks;
    const char *network;
    int shares_when_split;
    int traffic_class; /* padding then, which later ones would read */
};

#define NCCL_SETTINGS_MAGIC 0xcafebeefU
enum { NCCL_OLDEST_VERSION = 21800, NCCL_UNSET = INT_MIN };

enum { NCCL_OK = 0, NCCL_IN_PROGRESS = 7 };
enum { NCCL_SUM = 0, NCCL_PROD = 1, NCCL_MAX = 2, NCCL_MIN = 3, NCCL_AVG = 4 };
enum {
    NCCL_INT8 = 0,
    NCCL_UINT8 = 1,
    NCCL_INT32 = 2,
    NCCL_INT64 = 4,
    NCCL_FLOAT16 = 6,
    NCCL_FLOAT32 = 7,
    NCCL_FLOAT64 = 8,
    NCCL_BFLOAT16 = 9
};

/* clang-format off */
#define NCCL_REQUIRED_FUNCTIONS(X) \
    X(nccl_result, GetVersion, (int *)) \
    X(const char *, GetErrorString, (nccl_result)) \
    X(const char *, GetLastError, (nccl_handle)) \
    X(nccl_result, GetUniqueId, (nccl_id *)) \
    X(nccl_result, CommInitRankConfig, (nccl_handle *, int, nccl_id, int, nccl_config *)) \
    X(nccl_result, CommGetAsyncError, (nccl_handle, nccl_result *)) \
    X(nccl_result, CommFinalize, (nccl_handle)) \
    X(nccl_result, CommDestroy, (nccl_handle)) \
    X(nccl_result, CommAbort, (nccl_handle)) \
    X(nccl_result, GroupStart, (void)) \
    X(nccl_result, GroupEnd, (void)) \
    X(nccl_result, AllReduce, (const void *, void *, size_t, nccl_dtype, nccl_op, nccl_handle, nccl_stream)) \
    X(nccl_result, Reduce, (const void *, void *, size_t, nccl_dtype, nccl_op, int, nccl_handle, nccl_stream)) \
    X(nccl_result, ReduceScatter, (const void *, void *, size_t, nccl_dtype, nccl_op, nccl_handle, nccl_stream)) \
    X(nccl_result, Broadcast, (const void *, void *, size_t, nccl_dtype, int, nccl_handle, nccl_stream)) \
    X(nccl_result, AllGather, (const void *, void *, size_t, nccl_dtype, nccl_handle, nccl_stream)) \
    X(nccl_result, Send, (const void *, size_t, nccl_dtype, int, nccl_handle, nccl_stream)) \
    X(nccl_result, Recv, (void *, size_t, nccl_dtype, int, nccl_handle, nccl_stream))

/* From 2.19 on. */
#define NCCL_MEMORY_FUNCTIONS(X) \
    X(nccl_result, MemAlloc, (void **, size_t)) \
    X(nccl_result, MemFree, (void *)) \
    X(nccl_result, CommRegister, (nccl_handle, void *, size_t, void **)) \
    X(nccl_result, CommDeregister, (nccl_handle, void *))
/* clang-format on */

typedef struct nccl_functions {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): this declares a field */
#define DECLARE(result, name, parameters) result(*name) parameters;
    NCCL_REQUIRED_FUNCTIONS(DECLARE)
    NCCL_MEMORY_FUNCTIONS(DECLARE)
#undef DECLARE
} nccl_functions;

#endif
