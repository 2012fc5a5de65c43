if(NOT CMAKE_C_COMPILER_ID MATCHES Clang)
  message(FATAL_ERROR "DDP_BUILD_FUZZERS needs libFuzzer. Configure with CC=clang.")
endif()
set(DDP_FUZZ_SECONDS 3 CACHE STRING "How long ctest runs each fuzzer")
find_package(Threads REQUIRED)

# The layers that parse, built once more with coverage and sanitizers.
file(GLOB parsers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/base/*.c
     ${PROJECT_SOURCE_DIR}/src/control/*.c)
add_library(fuzzed STATIC ${parsers})
target_include_directories(fuzzed PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_options(fuzzed PUBLIC
  -O1 -g -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
target_link_libraries(fuzzed PUBLIC Threads::Threads -fsanitize=address,undefined)

add_executable(write_seeds write_seeds.c)
target_link_libraries(write_seeds PRIVATE fuzzed)
add_custom_target(fuzzers)

# Each has a corpus in this build folder, which starts from its seeds and grows with every run.
foreach(name address agent_store launcher member root settings wire)
  add_executable(fuzz_${name} fuzz_${name}.c fuzz.c scripted_network.c)
  target_link_libraries(fuzz_${name} PRIVATE fuzzed -fsanitize=fuzzer)
  target_link_options(fuzz_${name} PRIVATE
    LINKER:--wrap=socket_listen,--wrap=socket_accept,--wrap=socket_connect,--wrap=waiter_poll)
  add_dependencies(fuzzers fuzz_${name})
  add_test(NAME fuzz.${name}
    COMMAND fuzz_${name} -seed=1 -timeout=20 -max_total_time=${DDP_FUZZ_SECONDS} corpus/${name})
  set_tests_properties(fuzz.${name} PROPERTIES FIXTURES_REQUIRED seeds)
endforeach()
add_dependencies(fuzzers write_seeds)
add_test(NAME fuzz.seeds COMMAND write_seeds)
set_tests_properties(fuzz.seeds PROPERTIES FIXTURES_SETUP seeds)
