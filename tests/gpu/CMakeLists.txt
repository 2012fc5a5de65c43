ddp_add_test(cuda_test LIBRARIES ddp_core ddp cuda_double SOURCES driver_test.cpp tensors_test.cpp)
target_compile_options(cuda_test PRIVATE -Wno-dangling-else -O0)
target_compile_definitions(cuda_test PRIVATE NVCC_VERSION=$<TARGET_PROPERTY:ddp_core,NVCC_VERSION>)

# These use one stream, so ThreadSanitizer would find nothing in them.
set(cases "")
if(NOT DDP_SANITIZE MATCHES thread)
  set(cases lists blame alignment operands clips moves totals compression)
endif()
if(NOT DDP_SANITIZE)
  list(APPEND cases roundings large)
endif()
foreach(case IN LISTS cases)
  add_test(NAME DevicePasses.${case} COMMAND ${CMAKE_COMMAND} -E env
    LIBDDP_CUDA_LIBRARY=$<TARGET_FILE:cuda_double> $<TARGET_FILE:passes_check> ${case})
endforeach()

# The rest needs NVIDIA's compiler and headers. `scripts/test cuda` fails without them.
get_target_property(cuda_targets ddp_core CUDA_TARGETS)
if(NOT cuda_targets)
  return()
endif()

add_test(NAME DeviceKernels.CompileWithoutSpills COMMAND ${CMAKE_COMMAND}
  -DLOG=${PROJECT_BINARY_DIR}/kernels.fatbin.log "-DTARGETS=${cuda_targets}"
  -DLAUNCH_HEADER=${PROJECT_SOURCE_DIR}/src/kernels/cuda/launch.h
  -P ${CMAKE_CURRENT_SOURCE_DIR}/spills_check.cmake)

# Each compiles only if our own declarations agree with NVIDIA's.
file(REAL_PATH ${DDP_NVCC} nvcc)
cmake_path(SET toolkit NORMALIZE ${nvcc}/../..)
ddp_nvidia_wheel_folders(wheels)
find_path(DDP_NCCL_INCLUDE nccl.h HINTS ${wheels} ${toolkit} PATH_SUFFIXES nccl/include include)

function(ddp_add_api_check name)
  add_library(${name} OBJECT ${name}.cpp)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_include_directories(${name} SYSTEM PRIVATE ${ARGN} ${toolkit}/include)
endfunction()

ddp_add_api_check(driver_api_check)
if(DDP_NCCL_INCLUDE)
  ddp_add_api_check(nccl_api_check ${DDP_NCCL_INCLUDE})
endif()
