// Compiles only if driver_api.h agrees with NVIDIA's headers.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <type_traits>

#include "kernels/cuda/driver_api.h"

namespace {

// Our types are theirs, except that an int stands for an enumeration.
template <typename Theirs, typename = void> struct Spelled {
    using type = Theirs;
};
template <typename Theirs> struct Spelled<Theirs, std::enable_if_t<std::is_enum_v<Theirs>>> {
    static_assert(sizeof(Theirs) == sizeof(int));
    using type = int;
};
template <> struct Spelled<CUuuid> {
    static_assert(sizeof(CUuuid) == sizeof(cuda_uuid));
    using type = cuda_uuid;
};
template <typename Theirs> struct Spelled<Theirs *, std::enable_if_t<!std::is_function_v<Theirs>>> {
    using type = typename Spelled<Theirs>::type *;
};
template <typename Result, typename... Parameters> struct Spelled<Result (*)(Parameters...)> {
    using type = typename Spelled<Result>::type (*)(typename Spelled<Parameters>::type...);
};

#define SAME_FUNCTION(name, version, parameters)                                                   \
    static_assert(                                                                                 \
        std::is_same_v<decltype(cuda_functions::name), Spelled<PFN_##name##_v##version>::type>);
#define SAME_VALUE(ours, theirs) static_assert(static_cast<int>(ours) == static_cast<int>(theirs))

} // namespace

// cuda.h renames some, such as cuMemAlloc to cuMemAlloc_v2, in our struct as well as here.
CUDA_FUNCTIONS(SAME_FUNCTION)
static_assert(std::is_same_v<cuda_find_fn, Spelled<PFN_cuGetProcAddress_v12000>::type>);
static_assert(std::is_same_v<cuda_find_fn, Spelled<decltype(&cuGetProcAddress_v2)>::type>);

#define IS_OLD_ENOUGH(name, version, parameters) static_assert((version) <= DRIVER_OLDEST_VERSION);
CUDA_FUNCTIONS(IS_OLD_ENOUGH)

SAME_VALUE(DRIVER_OK, CUDA_SUCCESS);
SAME_VALUE(DRIVER_INVALID_VALUE, CUDA_ERROR_INVALID_VALUE);
SAME_VALUE(DRIVER_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
SAME_VALUE(DRIVER_NOT_INITIALIZED, CUDA_ERROR_NOT_INITIALIZED);
SAME_VALUE(DRIVER_NO_DEVICE, CUDA_ERROR_NO_DEVICE);
SAME_VALUE(DRIVER_INVALID_DEVICE, CUDA_ERROR_INVALID_DEVICE);
SAME_VALUE(DRIVER_INVALID_CONTEXT, CUDA_ERROR_INVALID_CONTEXT);
SAME_VALUE(DRIVER_NO_BINARY_FOR_GPU, CUDA_ERROR_NO_BINARY_FOR_GPU);
SAME_VALUE(DRIVER_INVALID_HANDLE, CUDA_ERROR_INVALID_HANDLE);
SAME_VALUE(DRIVER_NOT_FOUND, CUDA_ERROR_NOT_FOUND);
SAME_VALUE(DRIVER_NOT_READY, CUDA_ERROR_NOT_READY);
SAME_VALUE(DRIVER_ILLEGAL_ADDRESS, CUDA_ERROR_ILLEGAL_ADDRESS);
SAME_VALUE(DRIVER_LAUNCH_TIMEOUT, CUDA_ERROR_LAUNCH_TIMEOUT);
SAME_VALUE(DRIVER_ASSERTION, CUDA_ERROR_ASSERT);
SAME_VALUE(DRIVER_STACK_ERROR, CUDA_ERROR_HARDWARE_STACK_ERROR);
SAME_VALUE(DRIVER_LAUNCH_FAILED, CUDA_ERROR_LAUNCH_FAILED);
SAME_VALUE(DRIVER_NOT_SUPPORTED, CUDA_ERROR_NOT_SUPPORTED);
SAME_VALUE(DRIVER_CAPTURE_IMPLICIT, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
SAME_VALUE(DRIVER_PROC_LEGACY_STREAM, CU_GET_PROC_ADDRESS_LEGACY_STREAM);
SAME_VALUE(DRIVER_DEVICE_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME_VALUE(DRIVER_DEVICE_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME_VALUE(DRIVER_POINTER_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
SAME_VALUE(DRIVER_POINTER_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_MANAGED);
SAME_VALUE(DRIVER_POINTER_DEVICE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
SAME_VALUE(DRIVER_POINTER_RANGE_START, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR);
SAME_VALUE(DRIVER_POINTER_RANGE_BYTES, CU_POINTER_ATTRIBUTE_RANGE_SIZE);
SAME_VALUE(DRIVER_MEMORY_HOST, CU_MEMORYTYPE_HOST);
SAME_VALUE(DRIVER_MEMORY_DEVICE, CU_MEMORYTYPE_DEVICE);
SAME_VALUE(DRIVER_PINNED_PORTABLE, CU_MEMHOSTALLOC_PORTABLE);
SAME_VALUE(DRIVER_PINNED_MAPPED, CU_MEMHOSTALLOC_DEVICEMAP);
SAME_VALUE(DRIVER_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
SAME_VALUE(DRIVER_EVENT_WITHOUT_TIMING, CU_EVENT_DISABLE_TIMING);
SAME_VALUE(DRIVER_CAPTURE_NONE, CU_STREAM_CAPTURE_STATUS_NONE);
SAME_VALUE(DRIVER_CAPTURE_ACTIVE, CU_STREAM_CAPTURE_STATUS_ACTIVE);
SAME_VALUE(DRIVER_CAPTURE_MODE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED);

// A cast to a pointer is no constant, so this one is compared as text.
#define TEXT(value) #value
#define EXPANDED_TEXT(value) TEXT(value)
static_assert(DRIVER_STREAM_PER_THREAD == 2 &&
              __builtin_strcmp(EXPANDED_TEXT(CU_STREAM_PER_THREAD), "((CUstream)0x2)") == 0);
