# What needs no GoogleTest, so that scripts/gpu-check can build it on any machine with a GPU.
enable_language(CXX)
add_subdirectory(${PROJECT_SOURCE_DIR}/tests/gpu_double ${PROJECT_BINARY_DIR}/tests/gpu_double)

add_executable(passes_check ${CMAKE_CURRENT_LIST_DIR}/passes_check.cpp)
target_include_directories(passes_check PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(passes_check PRIVATE ddp_core)
target_compile_options(passes_check PRIVATE -O1)
add_dependencies(passes_check cuda_double)

add_executable(gpu_allreduce ${PROJECT_SOURCE_DIR}/bench/native/gpu_allreduce.c)
target_link_libraries(gpu_allreduce PRIVATE ddp ddp_core)

# Where there is GoogleTest, the check also gets the tests of this folder and of tests/devices.
if(NOT DDP_BUILD_TESTS)
  find_package(GTest QUIET)
  if(GTest_FOUND)
    enable_testing()
    add_subdirectory(${PROJECT_SOURCE_DIR}/tests EXCLUDE_FROM_ALL)
    get_directory_property(gpu_tests DIRECTORY ${CMAKE_CURRENT_LIST_DIR} BUILDSYSTEM_TARGETS)
    add_dependencies(passes_check ${gpu_tests} devices_test)
  endif()
endif()
