cmake_minimum_required(VERSION 3.26) # for the stable ABI in FindPython
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)

# It opens the library at run time, so it takes the header but does not link to it.
Python_add_library(ddp_python MODULE USE_SABI 3.11
  ext/arguments.c ext/array.c ext/block_list.c ext/bucket_set.c ext/buckets.c ext/buffer.c ext/call.c
  ext/call_read.c ext/communicator.c ext/courier.c ext/cuda_array.c ext/derive.c ext/device.c
  ext/dlpack.c ext/dlpack_export.c ext/errors.c ext/fork.c ext/gate.c ext/group.c ext/insight.c
  ext/library.c ext/log.c ext/memory.c ext/methods.c ext/module.c ext/pipeline.c ext/placement.c
  ext/records.c ext/sampler.c
  ext/recovery.c ext/scaler.c ext/statistics.c ext/store.c ext/tensor_list.c ext/tensors.c
  ext/held_parameters.c ext/loan.c ext/outcome.c ext/server.c ext/waiting.c ext/work.c)
set_target_properties(ddp_python PROPERTIES
  OUTPUT_NAME _ext SUFFIX .abi3.so C_VISIBILITY_PRESET hidden)
target_include_directories(ddp_python PRIVATE ${PROJECT_SOURCE_DIR}/include)
find_package(Threads REQUIRED)
target_link_libraries(ddp_python PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(SKBUILD)
  install(TARGETS ddp_python LIBRARY DESTINATION .)
endif()
