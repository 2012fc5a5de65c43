add_executable(ddp_cli
  main.c messages.c nodes.c options.c doctor.c info.c run.c serve.c bench.c
  doctor/findings.c doctor/pairs.c doctor/surroundings.c
  bench/measure.c bench/pattern.c bench/report.c bench/tune.c bench/workload.c
  launch/cpus.c launch/descendants.c launch/environment.c launch/keeper.c launch/launch.c
  launch/liaison.c launch/outcome.c launch/roster.c launch/servers.c launch/spawn.c
  launch/tagged_output.c launch/witness.c)
add_executable(ddp::cli ALIAS ddp_cli)
target_include_directories(ddp_cli PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ddp_cli PRIVATE ddp Threads::Threads)

# The installed tree may be moved, as a wheel's is.
file(RELATIVE_PATH library_from_command ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(ddp_cli PROPERTIES
  OUTPUT_NAME ddp EXPORT_NAME cli
  INSTALL_RPATH "$ORIGIN/${library_from_command}")
