ddp_add_test(simulation_test LIBRARIES ddp_core SANITIZED "-*512Ranks*:Theory.*"
  SOURCES network.c simulation_test.cpp world.c)
