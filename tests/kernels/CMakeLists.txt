ddp_add_test(kernels_test
  SOURCES harness.cpp oracle.cpp copy_test.cpp reduce_test.cpp select_test.cpp transform_test.cpp update_test.cpp
  LIBRARIES ddp_core)
