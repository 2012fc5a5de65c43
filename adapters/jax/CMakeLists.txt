# XLA's handlers need neither JAX nor Python to build, and open libddp at run time.
add_library(ddp_jax MODULE
  handlers/built_in.c handlers/shards.c handlers/step.c
  handlers/call.c handlers/collectives.c handlers/cuda.c handlers/gradient_set.c
  handlers/gradients.c handlers/library.c handlers/packing.c handlers/teams.c)
set_target_properties(ddp_jax PROPERTIES C_VISIBILITY_PRESET hidden)
target_include_directories(ddp_jax PRIVATE ${PROJECT_SOURCE_DIR}/include)
find_package(Threads REQUIRED)
target_link_libraries(ddp_jax PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})

if(SKBUILD)
  install(TARGETS ddp_jax LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
