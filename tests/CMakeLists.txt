enable_language(CXX)
find_package(GTest REQUIRED)
include(GoogleTest)

# Most of a test file's compile time goes into GoogleTest's headers, so the C++ files of a program
# are compiled as one. Their helpers then need different names.
option(DDP_UNITY_TESTS "Compile each test program's C++ files together" OFF)
set(CMAKE_UNITY_BUILD ${DDP_UNITY_TESTS})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
if(DDP_UNITY_TESTS)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-shadow>)
endif()
# These checks are for the library. In the tests' own code they add half to the compile time.
if(DDP_SANITIZE MATCHES undefined)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-sanitize=undefined>)
endif()

add_library(test_support STATIC support/census.cpp support/processes.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(test_support PUBLIC GTest::gtest GTest::gtest_main)

# ddp_add_test(name SOURCES ... LIBRARIES ...): each test case gets a process of its own.
# SANITIZED, a GoogleTest filter, picks the cases that are run under sanitizers too.
function(ddp_add_test name)
  cmake_parse_arguments(test "" "SANITIZED" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${test_SOURCES} ${PROJECT_SOURCE_DIR}/tests/support/sanitizers.cpp)
  target_link_libraries(${name} PRIVATE test_support ${test_LIBRARIES})
  list(FILTER test_SOURCES INCLUDE REGEX "\\.c$")
  set_source_files_properties(${test_SOURCES} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  if(DDP_SANITIZE AND test_SANITIZED)
    set(filter TEST_FILTER ${test_SANITIZED})
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES ${filter})
endfunction()

add_subdirectory(control)
add_subdirectory(core)
add_subdirectory(precision)
add_subdirectory(strategies)
add_subdirectory(link)
add_subdirectory(faults)
add_subdirectory(gpu)
add_subdirectory(nccl_double)
add_subdirectory(devices)

# These run on one thread.
if(NOT DDP_SANITIZE MATCHES thread)
  add_subdirectory(kernels)
  add_subdirectory(simulation)
endif()
