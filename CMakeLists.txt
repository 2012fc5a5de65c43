cmake_minimum_required(VERSION 3.22)

# The header holds the version, once.
file(STRINGS include/ddp_abi.h version_line REGEX "DDP_VERSION_MAJOR =")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_line}")
list(JOIN version_parts "." version)
project(libddp VERSION ${version} LANGUAGES C)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "libddp needs Linux.")
endif()

option(DDP_BUILD_TESTS "Build the tests; needs GoogleTest" OFF)
option(DDP_BUILD_EXAMPLES "Build the C example" OFF)
option(DDP_BUILD_PYTHON "Build the Python extension" OFF)
option(DDP_WERROR "Treat compiler warnings as errors" OFF)
set(DDP_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/CompilerFlags.cmake)

add_subdirectory(src)
if(DDP_BUILD_PYTHON)
  add_subdirectory(bindings/python)
endif()
if(DDP_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(DDP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
