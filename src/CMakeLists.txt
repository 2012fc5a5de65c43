find_package(Threads REQUIRED)

# Everything under the exported functions, as an archive that unit tests can link too.
add_library(ddp_core STATIC
  base/dtype.c base/log.c base/settings.c base/status.c base/text.c)
target_include_directories(ddp_core PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ddp_core PUBLIC Threads::Threads)
foreach(part kernels control cli)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${part}/CMakeLists.txt)
    add_subdirectory(${part})
  endif()
endforeach()
