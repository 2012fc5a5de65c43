// Holds libddp's own declarations to the real nccl.h. It only has to compile.
#include <nccl.h>

#include <cstddef>
#include <type_traits>

#define NCCL_API_USES_REAL_TYPES
using nccl_handle = ncclComm_t;
using nccl_stream = cudaStream_t;
using nccl_result = ncclResult_t;
using nccl_dtype = ncclDataType_t;
using nccl_op = ncclRedOp_t;
using nccl_id = ncclUniqueId;
using nccl_config = ncclConfig_t;
#include "engine/nccl/nccl_api.h"

#define SAME_TYPE(result, name, parameters)                                                        \
    static_assert(std::is_same_v<decltype(nccl_functions::name), decltype(&nccl##name)>, #name);
NCCL_REQUIRED_FUNCTIONS(SAME_TYPE)
NCCL_MEMORY_FUNCTIONS(SAME_TYPE)

// Elsewhere these are an int, a pointer and 128 bytes.
static_assert(sizeof(nccl_result) == sizeof(int) && sizeof(nccl_dtype) == sizeof(int) &&
              sizeof(nccl_op) == sizeof(int));
static_assert(std::is_pointer_v<nccl_handle> && std::is_pointer_v<nccl_stream>);
static_assert(sizeof(nccl_id) == 128 && alignof(nccl_id) == 1);

#define SAME_FIELD(ours, theirs)                                                                   \
    static_assert(offsetof(nccl_settings, ours) == offsetof(ncclConfig_t, theirs) &&               \
                  std::is_same_v<decltype(nccl_settings::ours), decltype(ncclConfig_t::theirs)>);
SAME_FIELD(size, size)
SAME_FIELD(magic, magic)
SAME_FIELD(version, version)
SAME_FIELD(blocking, blocking)
SAME_FIELD(cluster_size, cgaClusterSize)
SAME_FIELD(fewest_blocks, minCTAs)
SAME_FIELD(most_blocks, maxCTAs)
SAME_FIELD(network, netName)
SAME_FIELD(shares_when_split, splitShare)
SAME_FIELD(traffic_class, trafficClass)
static_assert(std::has_unique_object_representations_v<nccl_settings>, "it has padding");

constexpr ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
static_assert(defaults.magic == NCCL_SETTINGS_MAGIC && defaults.minCTAs == NCCL_UNSET);

#define SAME_VALUE(ours, theirs) static_assert(static_cast<int>(ours) == static_cast<int>(theirs));
SAME_VALUE(NCCL_OLDEST_VERSION, NCCL_VERSION(2, 18, 0))
SAME_VALUE(NCCL_OK, ncclSuccess)
SAME_VALUE(NCCL_IN_PROGRESS, ncclInProgress)
SAME_VALUE(NCCL_SUM, ncclSum)
SAME_VALUE(NCCL_PROD, ncclProd)
SAME_VALUE(NCCL_MAX, ncclMax)
SAME_VALUE(NCCL_MIN, ncclMin)
SAME_VALUE(NCCL_AVG, ncclAvg)
SAME_VALUE(NCCL_INT8, ncclInt8)
SAME_VALUE(NCCL_UINT8, ncclUint8)
SAME_VALUE(NCCL_INT32, ncclInt32)
SAME_VALUE(NCCL_INT64, ncclInt64)
SAME_VALUE(NCCL_FLOAT16, ncclFloat16)
SAME_VALUE(NCCL_FLOAT32, ncclFloat32)
SAME_VALUE(NCCL_FLOAT64, ncclFloat64)
SAME_VALUE(NCCL_BFLOAT16, ncclBfloat16)
