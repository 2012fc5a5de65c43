find_package(Threads REQUIRED)

# Everything under the exported functions, as an archive that unit tests can link too.
add_library(ddp_core STATIC
  base/dtype.c base/hash.c base/log.c base/machine.c base/pool.c base/settings.c base/status.c
  base/text.c base/thread.c base/wheel.c
  link/far.c link/knock.c link/team.c link/waker.c
  link/shm/arena.c link/shm/arena_file.c link/shm/doorbell.c link/shm/neighbours.c link/shm/pages.c
  link/shm/shm_link.c
  link/post/inquiry.c link/post/lines.c link/post/office.c link/post/receiving.c
  link/post/requests.c link/post/sending.c link/post/watch.c
  engine/collective.c engine/failure.c engine/pack.c engine/reducer.c
  engine/shm/diagnose.c engine/shm/exposure.c engine/shm/operation.c engine/shm/pull.c
  engine/shm/reduce.c engine/shm/shm_engine.c
  engine/p2p/compression.c
  engine/p2p/direct.c engine/p2p/opening.c engine/p2p/operation.c engine/p2p/p2p_engine.c
  engine/p2p/pipeline.c engine/p2p/plan.c engine/p2p/schedule.c engine/p2p/tasks.c
  engine/p2p/packs.c engine/p2p/testimony.c
  engine/nccl/library.c engine/nccl/nccl_comm.c engine/nccl/operations.c
  comm/device/attachment.c comm/device/calls.c comm/device/connect.c comm/device/flight.c
  comm/device/launch.c comm/device/leg.c comm/device/memory.c comm/device/pinned.c
  comm/device/watch.c
  comm/ballot.c comm/bundle.c comm/callbacks.c comm/comm.c comm/context.c comm/deadline.c
  comm/derive.c comm/election.c comm/exit.c comm/group.c comm/history.c comm/lateness.c
  comm/mailbag.c comm/progress.c comm/queue.c comm/shrink.c comm/stop.c comm/timeline.c comm/work.c)
# The first makes a square root one instruction, so that the library needs no libm. The second only
# has the optimizers' loops vectorised, and brings in no OpenMP.
target_compile_options(ddp_core PRIVATE -fno-math-errno -fopenmp-simd)
target_include_directories(ddp_core PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ddp_core PUBLIC Threads::Threads)
add_subdirectory(train)
add_subdirectory(kernels)
add_subdirectory(kernels/cuda)
add_subdirectory(control)
add_subdirectory(link/tcp)
add_subdirectory(link/ucx)

add_library(ddp_api OBJECT
  api/blocks.c api/buckets.c api/call.c api/checks.c api/collectives.c api/comm.c api/derive.c
  api/groups.c api/insight.c api/library.c api/local_call.c api/pipeline.c api/recovery.c
  api/replicas.c api/sampler.c api/scaler.c api/servers.c api/tensor_list.c api/tensors.c
  api/update.c api/work.c)
target_compile_definitions(ddp_api PRIVATE VERSION_TEXT="${PROJECT_VERSION}")
target_link_libraries(ddp_api PRIVATE ddp_core)

add_library(ddp SHARED $<TARGET_OBJECTS:ddp_api>)
add_library(ddp::ddp ALIAS ddp)
target_include_directories(ddp INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(ddp PRIVATE ddp_core)
# nodelete: threads and fork handlers must not outlive their code after a dlclose.
target_link_options(ddp PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/ddp.map LINKER:-z,nodelete)
set_target_properties(ddp PROPERTIES
  SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/ddp.map)

# A wheel cannot hold links, and has no use for a second copy of the library.
if(NOT SKBUILD)
  set_target_properties(ddp PROPERTIES VERSION ${PROJECT_VERSION})
  include(${PROJECT_SOURCE_DIR}/cmake/StaticLibrary.cmake)
endif()

add_subdirectory(cli)
