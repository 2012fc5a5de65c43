# What needs no GoogleTest, so that scripts/gpu-check can build it on any machine with a GPU.
enable_language(CXX)
add_subdirectory(${PROJECT_SOURCE_DIR}/tests/gpu_double ${PROJECT_BINARY_DIR}/tests/gpu_double)

add_executable(passes_check ${CMAKE_CURRENT_LIST_DIR}/passes_check.cpp)
target_include_directories(passes_check PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(passes_check PRIVATE ddp_core)
target_compile_options(passes_check PRIVATE -O1)
add_dependencies(passes_check cuda_double)
