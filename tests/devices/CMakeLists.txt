# On the doubles of the driver and NCCL. With DDP_TEST_GPU=1 the program runs on a real GPU, where
# it leaves out the suites whose names start with Doubled.
ddp_add_test(devices_test LIBRARIES layout_support ddp_core cuda_double
  SOURCES rig.cpp buckets_test.cpp calls_test.cpp failures_test.cpp
  SANITIZED "*/nccl:*Doubled*:*Every*/staged:*Steps*/staged")
add_dependencies(devices_test nccl_double)
target_compile_definitions(devices_test PRIVATE NCCL_DOUBLE_PATH="$<TARGET_FILE:nccl_double>")
target_compile_options(devices_test PRIVATE -Wno-dangling-else -O0)
