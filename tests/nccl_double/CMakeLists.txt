# Stands in for libnccl.so.2, through LIBDDP_NCCL_LIBRARY, on the double of the driver.
add_library(nccl_double SHARED nccl_double.cpp transfers.cpp)
target_include_directories(nccl_double PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(nccl_double PRIVATE cuda_double ddp_core)
target_link_options(nccl_double PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(nccl_double PROPERTIES OUTPUT_NAME nccl SOVERSION 2
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(nccl_double PRIVATE -O0)
