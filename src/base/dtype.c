#include "base/dtype.h"

typedef struct {
    const char *name;
    bool is_float;
} dtype_facts;

static const dtype_facts dtypes[] = {
    [DDP_FLOAT32] = {"float32", true}, [DDP_FLOAT64] = {"float64", true},
    [DDP_FLOAT16] = {"float16", true}, [DDP_BFLOAT16] = {"bfloat16", true},
    [DDP_INT8] = {"int8", false},      [DDP_UINT8] = {"uint8", false},
    [DDP_INT32] = {"int32", false},    [DDP_INT64] = {"int64", false},
};

const uint8_t dtype_sizes[DTYPE_END] = {
    [DDP_FLOAT32] = 4, [DDP_FLOAT64] = 8, [DDP_FLOAT16] = 2, [DDP_BFLOAT16] = 2,
    [DDP_INT8] = 1,    [DDP_UINT8] = 1,   [DDP_INT32] = 4,   [DDP_INT64] = 8,
};

static const char *const reductions[] = {
    [DDP_SUM] = "sum",
    [DDP_AVG] = "avg",
    [DDP_PROD] = "prod",
    [DDP_MIN] = "min",
    [DDP_MAX] = "max",
    [DDP_BIT_AND] = "bit_and",
    [DDP_BIT_OR] = "bit_or",
    [DDP_BIT_XOR] = "bit_xor",
    [DDP_LOGICAL_AND] = "logical_and",
    [DDP_LOGICAL_OR] = "logical_or",
    [DDP_LOGICAL_XOR] = "logical_xor",
};

static const dtype_facts *facts_of(ddp_dtype dtype) {
    return &dtypes[(uint32_t)dtype < sizeof dtypes / sizeof *dtypes ? dtype : 0];
}

bool dtype_is_float(ddp_dtype dtype) { return facts_of(dtype)->is_float; }
const char *dtype_name(ddp_dtype dtype) { return facts_of(dtype)->name; }

const char *reduction_name(ddp_op op) {
    return (uint32_t)op < sizeof reductions / sizeof *reductions ? reductions[op] : NULL;
}
