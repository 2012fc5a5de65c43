# Stands in for libcuda.so.1, through LIBDDP_CUDA_LIBRARY. Link it to use its controls.
add_library(cuda_double SHARED controls.cpp driver.cpp host_kernels.cpp machine.cpp)
target_include_directories(cuda_double
  PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}
  PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
find_package(Threads REQUIRED)
target_link_libraries(cuda_double PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(cuda_double PRIVATE -O0)
# The kernels view memory as packs.
set_source_files_properties(host_kernels.cpp PROPERTIES COMPILE_OPTIONS "-O1;-fno-strict-aliasing")
