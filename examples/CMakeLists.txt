add_executable(spirals spirals.c)
target_link_libraries(spirals PRIVATE ddp m)

# This brings the example and the command under the sanitizer presets.
if(DDP_BUILD_TESTS AND NOT CMAKE_CROSSCOMPILING)
  enable_testing()
  add_test(NAME Example.SpiralsOnThreeRanks COMMAND ddp_cli run -n 3 --tag $<TARGET_FILE:spirals>)
endif()
