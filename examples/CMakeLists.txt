add_executable(spirals spirals.c)
target_link_libraries(spirals PRIVATE ddp m)

add_executable(load_at_run_time load_at_run_time.c)
target_include_directories(load_at_run_time PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(load_at_run_time PRIVATE ${CMAKE_DL_LIBS})

# This brings the example and the command under the sanitizer presets.
if(DDP_BUILD_TESTS AND NOT CMAKE_CROSSCOMPILING)
  enable_testing()
  add_test(NAME Example.SpiralsOnThreeRanks COMMAND ddp_cli run -n 3 --tag $<TARGET_FILE:spirals>)
endif()
