ddp_add_test(precision_test LIBRARIES layout_support SANITIZED "-*/abc" SOURCES
  compression_test.cpp own_reduction_test.cpp scaler_test.cpp second_phase_test.cpp)
target_compile_options(precision_test PRIVATE -Wno-dangling-else -O0)
