ddp_add_test(simulation_test LIBRARIES ddp_core SOURCES network.c simulation_test.cpp world.c)
