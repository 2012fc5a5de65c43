ddp_add_test(link_test LIBRARIES ddp_core
  SANITIZED "Damage.*:TcpLink.*:UcxLink.*:*/shm:*tcp:*/ucx:*Exposes*:*Packets*"
  SOURCES conformance_test.cpp damage_test.cpp end.cpp opening_test.cpp rig.c tcp_test.cpp
    ucx_test.cpp)

ddp_add_test(ucx_loading_test LIBRARIES layout_support SOURCES ucx_loading_test.cpp)
# For its stand-in for access().
set_target_properties(ucx_loading_test PROPERTIES ENABLE_EXPORTS ON)

foreach(target link_test ucx_loading_test)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-dangling-else -O0>)
endforeach()

# Compiled when it is tested, so that CPATH can choose among copies of UCX.
add_test(NAME UcxApi.AgreesWithTheHeadersOfUcx COMMAND ${CMAKE_CXX_COMPILER} -std=c++17
  -fsyntax-only ${CMAKE_CURRENT_SOURCE_DIR}/ucx_api_check.cpp)
