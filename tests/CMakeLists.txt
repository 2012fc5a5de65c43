enable_language(CXX)
find_package(GTest REQUIRED)
include(GoogleTest)

add_library(test_support STATIC support/census.cpp support/processes.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(test_support PUBLIC GTest::gtest GTest::gtest_main)

# ddp_add_test(name SOURCES ... LIBRARIES ...): each test case gets a process of its own.
# SANITIZED, a GoogleTest filter, picks the cases that are run under sanitizers too.
function(ddp_add_test name)
  cmake_parse_arguments(test "" "SANITIZED" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${test_SOURCES} ${PROJECT_SOURCE_DIR}/tests/support/sanitizers.cpp)
  target_link_libraries(${name} PRIVATE test_support ${test_LIBRARIES})
  if(DDP_SANITIZE AND test_SANITIZED)
    set(filter TEST_FILTER ${test_SANITIZED})
  endif()
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES ${filter})
endfunction()

add_subdirectory(kernels)
add_subdirectory(control)
add_subdirectory(core)
add_subdirectory(precision)
add_subdirectory(link)
add_subdirectory(faults)
add_subdirectory(simulation)
add_subdirectory(gpu)
